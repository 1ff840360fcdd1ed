"""SGLang's entry points. They do nothing unless `SGLANG_PLATFORM` is commbackend.

SGLang calls `platform` while it is half imported, so the class is in a module of its own.
"""

import os


def platform() -> str | None:
    """The name of our platform class, if the user has asked for it."""
    asked = os.environ.get("SGLANG_PLATFORM") == "commbackend"
    return f"{__package__}._sglang_platform:Platform" if asked else None


def plugin() -> None:
    """Turns off SGLang's own shared memory, which on AMX and Arm goes round the process group."""
    if platform() is None:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.distributed.parallel_state.is_shm_available"
    HookRegistry.register(target, lambda *arguments, **keywords: False, HookType.REPLACE)
