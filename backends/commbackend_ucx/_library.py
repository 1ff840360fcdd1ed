"""Which copy of UCX is loaded, and how it is kept from changing the rest of the process."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from commbackend_shm import _core

# UCX reads these as it is loaded. By default it takes SIGHUP and the signals of a crash, patches
# malloc and mmap, loads its CUDA and ROCm modules, and prints each lost connection.
_HARMLESS = {
    "UCX_DEBUG_SIGNO": "0",
    "UCX_HANDLE_ERRORS": "none",
    "UCX_MEM_EVENTS": "n",
    "UCX_MEM_MALLOC_HOOKS": "n",
    "UCX_MEM_MMAP_HOOK_MODE": "none",
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_MODULES": "^cuda,gdrcopy,rocm,ze,gaudi,fuse",
    "UCX_VFS_ENABLE": "n",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}
_environment_lock = threading.Lock()


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """UCX takes some settings only from the environment, where other copies must not find them."""
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)


@functools.cache
def bundled_library() -> "_core.UcxLibrary":
    """The private copy, which has only TCP. Raises RuntimeError."""
    file = Path(_core.__file__).with_name("libucx") / "libcommbackend_ucp.so"
    return _load(str(file), "commbackend_")


@functools.cache
def system_library() -> "_core.UcxLibrary":
    """Raises RuntimeError."""
    return _load("libucp.so.0", "")


def system_has_rdma() -> bool:
    """Whether there is an InfiniBand or RoCE device, and a UCX of the system's that drives it."""
    if not any(Path("/sys/class/infiniband").glob("*")):
        return False
    try:
        return Path(system_library().path).with_name("ucx").joinpath("libuct_ib.so.0").exists()
    except RuntimeError:
        return False


def _load(file: str, prefix: str) -> "_core.UcxLibrary":
    with environment(_HARMLESS | {"UCX_LOG_LEVEL": os.environ.get("UCX_LOG_LEVEL", "fatal")}):
        return _core.UcxLibrary(file, prefix)
