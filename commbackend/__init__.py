"""A pluggable communication layer for PyTorch."""

# The names are loaded on first use. torch imports this package, for `_hook`, while it is itself
# only half imported, and `commbackend status` must answer without waiting for torch.

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from . import _private` asks here before it imports the submodule.
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module 'commbackend' has no attribute {name!r}")
        _load()
        if name not in globals():
            raise AttributeError(f"module 'commbackend' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return [*globals()]

    def _load() -> None:
        public = importlib.import_module("._public", __name__)
        globals().update({name: getattr(public, name) for name in ["__all__", *public.__all__]})
        # Python reads a module's attributes sooner without these.
        globals().pop("__getattr__", None)
        globals().pop("__dir__", None)
