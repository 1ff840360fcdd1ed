"""Finds backend classes by name, loading a plugin only when it is asked about."""

import functools
import re
from importlib.metadata import EntryPoint, entry_points

from .._base.errors import BackendUnavailableError, ConfigError, unknown_name
from .._group.backend import Backend
from .config import AUTO, NAME_PATTERN

registered: dict[str, type[Backend]] = {}


@functools.cache
def installed() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group="commbackend.backends")}


def register_backend(name: str, cls: type[Backend]) -> None:
    """Makes `cls` selectable as `name` in this process, for code that is not packaged yet."""
    name = name.strip().lower()
    if name == AUTO or not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(f"{name!r} cannot name a backend: use letters, digits and underscores")
    _require_backend(cls)
    if name in installed() or registered.setdefault(name, cls) is not cls:
        raise ValueError(f"there is already a backend named {name!r}")


def backend_names() -> list[str]:
    return sorted({*installed(), *registered})


def backend_class(name: str) -> type[Backend]:
    if name in registered:
        return registered[name]
    if name not in installed():
        raise ConfigError(unknown_name("backend", name, [AUTO, *backend_names()]))
    point = installed()[name]
    try:
        cls: type[Backend] = point.load()
        _require_backend(cls)
    except (Exception, SystemExit) as error:
        raise BackendUnavailableError(
            f"the plugin {point.value} of backend {name!r} failed to load "
            f"({type(error).__name__}: {error}); reinstall or remove it"
        ) from error
    return cls


def own_priority(cls: type[Backend]) -> int | None:
    """None if it comes from another backend: installing a subclass must not change `auto`."""
    for base in cls.__mro__:
        if base is not cls and issubclass(base, Backend) and not base.__abstractmethods__:
            return None
        if "priority" in vars(base):
            break
    return cls.priority


def unavailable_reason(name: str) -> str | None:
    """Why `name` cannot run in this process, or None. A broken plugin is a reason, not an error."""
    try:
        return backend_class(name).unavailable_reason()
    except ConfigError:
        raise
    except BackendUnavailableError as error:
        return str(error)
    except Exception as error:
        return f"its availability check failed ({type(error).__name__}: {error})"


def _require_backend(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise TypeError(f"{cls!r} is not a subclass of commbackend.Backend")
    if cls.__abstractmethods__:
        raise TypeError(f"{cls.__name__} lacks {', '.join(sorted(cls.__abstractmethods__))}")
