"""A link: a group whose members belong to different jobs, and keep their own default worlds."""

import dataclasses
import os
import time
from weakref import WeakValueDictionary

from torch.distributed import PrefixStore

from .._base.errors import CommError, CommTimeoutError, ConfigError, PeerError, name_ranks
from .._base.values import Timeout, as_integer, parse_duration
from .._group.backend import Backend, default_world
from .._group.lifetime import end_groups_with_worker_process
from .._group.liveness import LivenessProbe, neighbours
from .._group.membership import DEFAULT_TIMEOUT
from .._group.state import Origin, state_of
from .._ops.transport import Rendezvous
from .._runtime.session import Session
from .._setup import rendezvous
from .._setup.admission import arrive
from .._setup.namespace import fresh_namespace
from .._setup.selection import build, check_spec

# By process, address, name and rank.
_open_links: WeakValueDictionary[tuple[int, str, str, int], Backend] = WeakValueDictionary()


def open_link(
    name: str,
    address: str | os.PathLike[str],
    *,
    rank: int,
    size: int,
    backend: str = "auto",
    timeout: Timeout | None = None,
    wait: Timeout = DEFAULT_TIMEOUT,
) -> Backend:
    """A group of `size` processes from any jobs, which all call this. It needs no `init`.

    Its rank 0 listens at `address`, which is "host:port" or a file. It waits up to `wait` for the
    members, and `timeout` is that of the link's calls. Opening it again ends the earlier one.
    """
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"open_link: name must be some text, not {name!r}")
    rank, size = as_integer(rank, "open_link: rank"), as_integer(size, "open_link: size")
    if not 0 <= rank < size:
        raise ConfigError(f"link {name!r}: rank {rank} does not exist in a link of size {size}")
    spec_timeout = check_spec(backend).get("timeout", DEFAULT_TIMEOUT)
    seconds = spec_timeout if timeout is None else parse_duration(timeout)
    patience = parse_duration(wait)
    key = (os.getpid(), str(address), name, rank)
    if (earlier := _open_links.pop(key, None)) and not state_of(earlier).health.closed:
        state_of(earlier).health.abort_local("opened the link again")
        earlier.destroy_process_group()

    world = default_world()
    local_rank = world.local_rank if world else rendezvous.find_local_rank(0)
    origin = Origin(tuple(range(size)), local_rank, name, link_session=Session())
    deadline = time.monotonic() + patience
    while True:
        try:
            store = rendezvous.find_link(address, rank, deadline - time.monotonic(), seconds)
            place = Rendezvous(PrefixStore(f"links/{name}", store), rank, size, local_rank)
            link = _connect(backend, place, origin, deadline, seconds)
        except (PeerError, CommTimeoutError) as error:
            if time.monotonic() < deadline:  # a member died on its way in, and may be restarted
                continue
            missing = name_ranks(error.ranks) or "a member"
            raise CommTimeoutError(
                f"link {name!r} of size {size} at {address} did not open within {patience:g} s: "
                f"{missing} did not come",
                error.ranks,
            ) from error
        except CommError as error:
            raise type(error)(f"link {name!r}: {error}", error.ranks) from error
        end_groups_with_worker_process()
        return _open_links.setdefault(key, link)


def _connect(
    spec: str, place: Rendezvous, origin: Origin, deadline: float, timeout: float
) -> Backend:
    store, processes = fresh_namespace(place, deadline - time.monotonic())
    liveness = LivenessProbe(neighbours(dict(enumerate(processes)), place.rank))
    origin = dataclasses.replace(origin, liveness=liveness)
    # A member may have answered and then stopped waiting. That must not cost the link's timeout.
    arrive(store, place.rank, origin, None)
    return build(spec, store, place.rank, timeout, origin)
