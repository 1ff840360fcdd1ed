"""Prints reference.md from the signatures and docstrings of the public modules."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from commbackend import Backend

MODULES = ("", ".functional", ".nested", ".recorder", ".testing", ".plugin")


def definition(member: Any) -> Any:
    """From the source, which has the types under the names that a user would write."""
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(member)))).body[0]


def signature(name: str, function: Any) -> str:
    if "<locals>" in function.__qualname__ and not hasattr(function, "__wrapped__"):
        return f"{name}{inspect.signature(function)}"
    node = definition(function)
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{name}({arguments})" + (f" -> {ast.unparse(node.returns)}" if node.returns else "")


def entry(name: str, member: Any) -> Iterator[str]:
    if isinstance(member, property):
        yield f"`{name}: {ast.unparse(definition(member.fget).returns)}`"
    else:
        yield f"`{signature(name, member)}`"
    if text := member.__doc__:
        yield textwrap.indent(inspect.cleandoc(text), "> ", lambda line: True).replace(
            "> \n", ">\n"
        )


def members(cls: type) -> Iterator[str]:
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("commbackend")]
    found = {name: value for base in ours for name, value in vars(base).items()}
    if issubclass(cls.__base__, Backend):  # what it inherits or overrides is listed there
        ours, found = [cls], {name: found[name] for name in found if not hasattr(Backend, name)}
    for base in ours:
        for node in definition(base).body:
            if isinstance(node, ast.AnnAssign | ast.Assign) and ast.unparse(node)[0] != "_":
                yield f"`{cls.__name__}.{ast.unparse(node)}`"
    for name, value in found.items():
        value = getattr(value, "__func__", value)
        if name[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
            yield from entry(f"{cls.__name__}.{name}", value)


def section(module: Any) -> Iterator[str]:
    yield f"## {module.__name__}"
    for name in sorted(module.__all__, key=lambda name: (not name.islower(), name)):
        member = getattr(module, name)
        if inspect.isfunction(member):
            yield from entry(name, member)
        elif inspect.isclass(member):
            yield f"### {name}"
            yield from filter(None, [ast.get_docstring(definition(member))])
            yield from members(member)
        elif isinstance(member, int):
            yield f"`{name} = {member}`"


if __name__ == "__main__":
    print(
        "# Reference\n\n`make reference` writes this page. [API](api.md) says what the calls mean."
    )
    for suffix in MODULES:
        for paragraph in section(importlib.import_module(f"commbackend{suffix}")):
            print(f"\n{paragraph}")
