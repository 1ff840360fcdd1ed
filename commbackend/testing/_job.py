"""What passes between a caller and its ranks: the job, the caller's context, and the outcomes."""

import importlib
import importlib.util
import io
import os
import pickle
import signal
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from .._setup import registry


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle sends modules by name, but not those of a subclass, such as torch's configs.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def serialize(value: Any) -> bytes:
    """Plain pickle refuses lambdas, and cannot load tensors of the newer dtypes."""
    buffer = io.BytesIO()
    pickling = SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler)
    torch.save(value, buffer, pickle_module=pickling, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def deserialize(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


def _module_locations() -> dict[str, tuple[str | None, bool]]:
    """The file of each loaded module, and whether it is a package."""
    modules = {name: getattr(module, "__dict__", {}) for name, module in sys.modules.copy().items()}
    return {
        name: (module.get("__file__"), "__path__" in module)
        for name, module in modules.items()
        if isinstance(module.get("__file__"), str) or "__path__" in module
    }


@dataclass(frozen=True)
class Context:
    """The state of the calling process that its ranks take on."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    path: list[str] = field(default_factory=lambda: list(sys.path))
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))
    directory: str = field(default_factory=os.getcwd)
    modules: dict[str, tuple[str | None, bool]] = field(default_factory=_module_locations)

    def enter(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        if sys.path != self.path:  # it may lead to other plugins
            registry.installed.cache_clear()
        sys.path[:], sys.argv[:] = self.path, self.arguments
        os.chdir(self.directory)
        sys.path_importer_cache.clear()
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finds a module that the caller loaded from outside sys.path, as test runners can."""
        if name not in self.modules:
            return None
        file, is_package = self.modules[name]
        if file is None:
            return ModuleSpec(name, None, is_package=is_package)
        return importlib.util.spec_from_file_location(name, file)


@dataclass(frozen=True)
class Job:
    call: bytes  # a function of no arguments, which only the ranks load
    size: int
    timeout: float
    wait_for: Collection[int]
    stop_on_failure: bool
    finalize: bool
    environment: dict[str, str]
    context: Context = field(default_factory=Context)


@dataclass
class Outcome:
    """How one rank ended."""

    rank: int
    #: Whether the function returned, and what.
    returned: bool = False
    value: Any = None
    #: What it raised, with the traceback as text, and when (on the monotonic clock).
    error: BaseException | None = None
    traceback: str = ""
    raised_at: float = 0.0
    #: Negative for a signal. None if the rank was still running when the job ended.
    exit_code: int | None = None
    #: Its threads' Python stacks, if it crashed or ran out of time.
    stacks: str = ""

    @property
    def signal(self) -> signal.Signals | None:
        killed = self.exit_code is not None and -self.exit_code in set(signal.Signals)
        return signal.Signals(-(self.exit_code or 0)) if killed else None
