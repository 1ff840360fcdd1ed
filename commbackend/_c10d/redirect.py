"""Wraps one of torch's functions in place, for the programs that have imported it by name too."""

import inspect
import types
from collections.abc import Callable
from typing import Any


def redirect(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """From now on, a call of `function` runs `wrapper(original, *arguments)`."""
    function = inspect.unwrap(function)  # torch's logging decorators stay around it
    original = types.FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__

    # It runs with the globals of torch's module, so what it needs comes as a default.
    def forward(*arguments: Any, _route: Any, **keywords: Any) -> Any:
        return _route[0](_route[1], *arguments, **keywords)

    function.__kwdefaults__ = {"_route": (wrapper, original)}
    function.__code__, function.__defaults__ = forward.__code__, None
    function.__wrapped__ = original
