"""vLLM's entry points. They do nothing unless `VLLM_PLUGINS` names commbackend.

vLLM calls `platform` while it is half imported, so the classes are in a module of their own.
"""

import os

from .._base.errors import ConfigError


def platform() -> str | None:
    """The name of our platform class, if the user has asked for it."""
    asked = "commbackend" in os.environ.get("VLLM_PLUGINS", "").split(",")
    return f"{__package__}._vllm_platform.Platform" if asked else None


def check() -> None:
    """Raises if the user has asked for our platform, and vLLM has passed over it."""
    if platform() is None:
        return
    from vllm.platforms import current_platform

    if current_platform.dist_backend != "commbackend":
        raise ConfigError(
            f"VLLM_PLUGINS names commbackend, but vLLM chose {type(current_platform).__name__}. "
            "Unset VLLM_TARGET_DEVICE: with it, vLLM skips every platform plugin"
        )
