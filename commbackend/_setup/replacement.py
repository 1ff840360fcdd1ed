"""What the launchers and the ranks of `commbackend run --replace` tell each other in the store."""

import json
import os
from collections.abc import Sequence

from torch.distributed import PrefixStore, Store, TCPStore

from .._base.store import read_present, unprefixed

VARIABLE = "COMMBACKEND_REPLACE"
#: The states of a place. Any other text describes the failure that has left it vacant.
RUNNING, FINISHED = "running", "finished"
_LATEST_WORLD = "worlds/latest"


class Roster:
    """A job has a place for each rank that was launched, which keeps that rank's number."""

    def __init__(self, store: Store) -> None:
        self.store: Store = PrefixStore("commbackend/replace", unprefixed(store))

    def states(self, places: Sequence[int]) -> list[str]:
        return [state.decode() for state in self.store.multi_get([*map(_key, places)])]

    def set_state(self, place: int, state: str) -> None:
        self.store.set(_key(place), state)

    def leave(self, place: int, state: str) -> None:
        """A replacement that ends before it has joined leaves the place as it was."""
        if self.store.compare_set(_key(place), RUNNING, state).decode() == FINISHED:
            self.store.set(FINISHED, str(place))

    def finished_place(self) -> int | None:
        """One whose script has run to its end, if there is any. It will stay vacant."""
        return int(self.store.get(FINISHED)) if self.store.check([FINISHED]) else None

    def enter_world(self, place: int, identity: str) -> None:
        self.set_state(place, RUNNING)
        for key in (f"worlds/{place}", _LATEST_WORLD):
            self.store.set(key, json.dumps(identity))

    def has_world(self) -> bool:
        return self.store.check([_LATEST_WORLD])

    def in_latest_world(self, places: Sequence[int]) -> list[int]:
        """All of them, if the ranks have made no world."""
        keys = [_LATEST_WORLD, *(f"worlds/{place}" for place in places)]
        latest, *worlds = read_present(self.store, keys)
        return [place for place, world in zip(places, worlds, strict=True) if world == latest]


def is_expected() -> bool:
    """Whether this process runs under `--replace`."""
    return bool(os.environ.get(VARIABLE))


def roster_of(store: Store | None) -> Roster | None:
    """None unless this process runs under `--replace`, and `store` is its launcher's."""
    if not is_expected() or store is None:
        return None
    store = unprefixed(store)
    is_launchers = isinstance(store, TCPStore) and str(store.port) == os.environ.get("MASTER_PORT")
    return Roster(store) if is_launchers else None


def own_place() -> int:
    return int(os.environ["RANK"])


def place_count() -> int:
    return int(os.environ["WORLD_SIZE"])


def is_replacement() -> bool:
    return is_expected() and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"


def _key(place: int) -> str:
    return f"places/{place}"
