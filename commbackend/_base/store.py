"""Exchanges through the rendezvous store, for set-up and for when the transport has failed."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.distributed import PrefixStore, Store

from .errors import ERROR_TYPES, CommError

T = TypeVar("T")


def poll(done: Callable[[], bool], seconds: float) -> bool:
    """Whether `done` came true in time. A store's own waits ignore Ctrl-C, and log noise."""
    deadline, pause = time.monotonic() + seconds, 1e-4
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return True


def unprefixed(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def read_present(store: Store, keys: Sequence[str]) -> list[Any]:
    """The JSON value under each key, or None where there is none yet."""
    return [json.loads(store.get(key)) if store.check([key]) else None for key in keys]


def attempt(use_store: Callable[[], T], seconds: float) -> T | None:
    """The result, or None if the store fails or stalls: its host may be the rank at fault."""
    results: list[T] = []

    def run() -> None:
        try:
            results.append(use_store())
        except RuntimeError:
            return

    thread = threading.Thread(target=run, name="commbackend-store", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # out of threads, which may be the very failure to report
        run()
    else:
        thread.join(seconds)
    return results[0] if results else None


def publish_cause(store: Store, error: CommError) -> CommError:
    """Offers `error` as the group's first cause, and returns the one that really came first."""
    offer = json.dumps([type(error).__name__, str(error), error.ranks])
    first = store.compare_set("cause", "", offer).decode()
    return error if first == offer else _decode(json.loads(first))


def published_cause(store: Store) -> CommError | None:
    (cause,) = read_present(store, ["cause"])
    return _decode(cause) if cause else None


def _decode(cause: list[Any]) -> CommError:
    kind, message, ranks = cause
    return ERROR_TYPES.get(kind, CommError)(message, ranks)
