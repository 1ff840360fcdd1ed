"""In the ranks of `commbackend run`: a script that asks for Gloo, or for nothing, gets ours."""

import atexit
import functools
import logging
import os
import signal
import threading
from typing import Any

from torch.distributed import distributed_c10d as c10d

from . import NAME

_REPLACED = {"undefined": "no backend", "gloo": "gloo", "cpu:gloo": "gloo"}


def install() -> None:
    # Every way to make a group ends in this helper, under whatever name the script imported it.
    original = c10d._new_process_group_helper
    announced = os.environ.get("LOCAL_RANK", "0") != "0"

    @functools.wraps(original)
    def new_process_group(
        size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal announced
        if asked := _REPLACED.get(str(backend)):
            backend = NAME
            if not announced:
                announced = True
                spec = os.environ.get("COMMBACKEND", "").strip() or "auto"
                text = "commbackend run: the script asks for %s, and gets commbackend on %s"
                logging.getLogger(NAME).warning(text, asked, spec)
        return original(size, rank, ranks, backend, *args, **kwargs)

    c10d._new_process_group_helper = new_process_group  # type: ignore[assignment]
    atexit.register(_keep_exit_status)


def _keep_exit_status() -> None:
    """A peer can fail over this rank's exit and be gone first. torchrun then ends this one too."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
