"""The exceptions, and the phrases that their messages share."""

import difflib
from collections.abc import Iterable, Sequence


class CommError(RuntimeError):
    """The base of every failure but a bad local argument. `ranks` are the global ranks at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class ConfigError(CommError):
    """A config string, an option or the launcher's environment is wrong."""


class BackendUnavailableError(CommError):
    """The backend cannot serve these ranks on these machines."""


class UnsupportedError(CommError, NotImplementedError):
    """The transport cannot do this at all. Nothing was sent, and the group still works."""


class MismatchError(CommError):
    """The ranks made different calls."""


class PeerError(CommError):
    """A rank died, left, failed or aborted the group."""


class CommTimeoutError(CommError):
    """A rank did not arrive in time."""


class NoRouteError(BackendUnavailableError):
    """The hosts cannot reach each other, which no other backend would change."""

    #: For each link that failed, the first global rank of the calling and of the called host.
    links: Sequence[tuple[int, int]] = ()


ERROR_TYPES: dict[str, type[CommError]] = {
    kind.__name__: kind for kind in (*CommError.__subclasses__(), NoRouteError)
}


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1, rank 3', cut short where a long list would bury the rest of the message."""
    names = [f"rank {rank}" for rank in ranks]
    return (
        ", ".join(names) if len(names) <= 8 else f"{', '.join(names[:8])} and {len(names) - 8} more"
    )


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> str:
    """The message for a misspelt name: the nearest valid one, then all of them."""
    valid = sorted(valid)
    nearest = difflib.get_close_matches(name, valid, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{hint} Valid: {', '.join(valid) or 'none'}"
