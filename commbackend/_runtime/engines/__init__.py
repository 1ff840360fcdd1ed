"""The engines, which run a group's calls: on a thread, on a stream, inline or in native code."""

from collections.abc import Callable
from typing import Any

from ..._ops.primitives import Primitives
from ..health import Health
from .base import Engine, InlineEngine
from .native import NativeEngine, has_native_path
from .stream import StreamEngine
from .thread import ThreadEngine


def make_engine(
    transport: Primitives,
    health: Health,
    open_blocks: dict[Any, Any],
    on_load_change: Callable[[], None],
) -> Engine:
    if transport.async_mode == "stream":
        return StreamEngine(transport, health, open_blocks)
    if transport.async_mode == "inline":
        return InlineEngine(transport, health, open_blocks)
    kind = NativeEngine if has_native_path(transport) else ThreadEngine
    return kind(transport, health, open_blocks, on_load_change)
