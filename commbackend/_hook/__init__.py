"""Registers the torch.distributed backend "commbackend". Every `import torch` runs this.

It imports none of the framework until a group is asked for: torch is only half imported at this
point, and a program that does not use us must not pay for us.
"""

import os
import warnings
from typing import Any

NAME = "commbackend"


def register() -> None:
    try:
        import torch
        import torch.distributed as dist

        if not dist.is_available() or NAME in dist.Backend.backend_list:
            return
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        # Not among `devices`, for which torch could make us the default. This starts no runtime.
        if accelerator := torch.accelerator.current_accelerator():
            dist.Backend.backend_capability[NAME] = ["cpu", accelerator.type]
        if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        if os.environ.get("COMMBACKEND_RUN"):
            from . import takeover

            takeover.install()
    except Exception as error:
        warnings.warn(f"commbackend could not register with torch: {error!r}", stacklevel=1)


def _create(request: Any, pg_options: Any) -> Any:
    from .. import _public  # noqa: F401
    from .._c10d.creation import create

    return create(request, pg_options)


class _Plugins(dict[str, Any]):
    """Until 2.14, torch leaves a "cpu:gloo" group without a default backend if `keys` has any."""

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()
