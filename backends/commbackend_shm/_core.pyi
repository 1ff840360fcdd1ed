import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commbackend import CommError

MAX_RANKS: int
MAX_LANES: int
ANY_SOURCE: int
CONTROL_BYTES: int
HAS_UCX: bool
UCX_EAGER_BYTES: int

def available_memory() -> int: ...
def carries(dtype: torch.dtype) -> bool: ...
def cpu_quota() -> tuple[int, float] | None:
    """The cgroup with the tightest quota, and that quota in cores."""

def create_memory_file(size: int, name: str, /) -> int: ...
def enter_worker() -> None: ...
def simd_levels() -> list[str]: ...
def torch_abi(speed: bool) -> dict[str, bool]:
    """Turns the uses of torch's internals that serve only speed on or off. They start off.

    It returns the name of each use, and whether it is now made: one whose probe fails is not.
    """

class Route(enum.Enum):
    auto = 0
    cache = 1
    memory = 2

class Tuning:
    def __init__(
        self,
        buffer: int,
        chunk: int,
        one_shot: int,
        lane: int,
        stream: int,
        threads: int,
        simd: str,
        route: Route,
        domains: Sequence[int],
    ) -> None: ...
    def region_bytes(self, size: int, /) -> int: ...
    def staging_bytes(self, size: int, /) -> int: ...

class Mapping:
    def __init__(self, fd: int, regions: int, region_bytes: int, /) -> None: ...
    def address(self, rank: int, /) -> int: ...

class Heap:
    def __init__(self, fd: int, ranks: int, region_bytes: int, rank: int, /) -> None: ...

class HeapBlock:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Pending:
    """An async collective, a coalescing block or a transfer. It keeps its tensors alive.

    Any thread may use it. In a forked child, `wait` and `done` raise a CommError.
    """

    @property
    def name(self) -> str: ...
    @property
    def source(self) -> int | None:
        """The global rank of a finished receive's sender."""
    @property
    def group_peer(self) -> int | None:
        """The group rank that a transfer names."""
    @property
    def group_source(self) -> int | None: ...
    def result(self) -> list[Tensor]:
        """The outputs, or the inputs if there are none."""
    def wait(self, seconds: float | None = None, /) -> bool:
        """False if the seconds ran out, and the call goes on. Raises the group's failure."""
    def done(self) -> bool:
        """Whether it has ended, well or badly. It does not block."""
    def hurry(self) -> None:
        """Has the core's thread run it now, for a caller that may never wait."""

class BaseGroup:
    """A group on any transport. Each transport has a subclass that builds it."""

    def run(self, op: str, /, *arguments: Any) -> None:
        """A blocking collective, with the arguments of its entry less `async_op`."""
    def start(
        self, is_send: bool, tensor: Tensor, peer: int, tag: int, at_most: bool, /
    ) -> Pending: ...
    def skip(self) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def dead_ranks(self) -> list[int]: ...
    def abort(self, kind: type[CommError], message: str, ranks: Sequence[int], /) -> None: ...
    def close(self) -> None: ...

class Group(BaseGroup):
    """A group on shared memory."""

    def __init__(
        self,
        memory: Mapping,
        rank: int,
        ranks: Sequence[int],
        name: str,
        timeout: float,
        crowded: bool,
        tuning: Tuning,
        cpus: Sequence[int],
        cores: float,
        heap: Heap | None,
        /,
    ) -> None: ...
    def allocate(self, size: int, /) -> HeapBlock | None: ...
    def add_symmetric(self, mapping: Mapping, /) -> None: ...

class UcxLibrary:
    def __init__(self, file: str, symbol_prefix: str, /) -> None: ...
    @property
    def path(self) -> str: ...
    @property
    def version(self) -> str: ...

class UcxWorker:
    """The process's worker with these settings. A new one reads them from the environment."""

    def __init__(self, library: UcxLibrary, settings: str, cpus: Sequence[int], /) -> None: ...
    @staticmethod
    def is_lost_to_fork() -> bool: ...
    @property
    def contact(self) -> bytes: ...

class UcxGroup(BaseGroup):
    def __init__(
        self,
        worker: UcxWorker,
        contacts_and_tokens: Sequence[tuple[bytes, int]],
        rank: int,
        ranks: Sequence[int],
        name: str,
        timeout: float,
        crowded: bool,
        cpus: Sequence[int],
        cores: float,
        /,
    ) -> None: ...
    def connect(self) -> None:
        """Once every rank has made its group: raises a CommError unless they reach each other."""
    def sent(self) -> tuple[int, int]:
        """The frames and bytes that this rank has sent."""

class HybridGroup(BaseGroup):
    """It takes over the transports of the two groups, on which nobody else may make calls."""

    def __init__(
        self,
        host: Group,
        network: UcxGroup,
        board: Mapping,
        ranks_by_host: Sequence[Sequence[int]],
        rank: int,
        reproducible: bool,
        /,
    ) -> None: ...
    @staticmethod
    def board_bytes(ranks_by_host: Sequence[Sequence[int]], /) -> tuple[int, int]:
        """The size of a rank's region of `board`, and how much of it must be reserved at once."""

class NativePath:
    """Takes a call's raw arguments before the framework does, and looks the same to the peers."""

    def __init__(self, group: BaseGroup, /) -> None: ...
    def attach(self, blocks: dict[Any, Any], handle: type, /) -> None:
        """`blocks` holds the process's open coalescing blocks.

        An async call returns a `handle` whose `_pending` is set, and whose `__init__` has not run.
        `handle` gets a `wait`, which leaves a call with arguments, or one that fails, to its base.
        """
    def entry(
        self, op: str, general: Callable[..., Any], off: bool = False
    ) -> Callable[..., Any] | None:
        """The function for `op`, if there is one. With `off`, the switched-off one.

        It takes unchecked, positional arguments, and returns None, or a handle if
        `async_op` is true. It returns `general(*arguments)` for any that it does not take, when
        the group has failed, under a torch dispatch mode or torch.jit.trace, and while a block is
        open (but see `open_block`). `src` and `dst` are global ranks, `group_src` and `group_dst`
        are relative to the group, and the unused one is None.

            all_reduce(tensor, op, async_op)
            all_reduce_coalesced(tensors, op, async_op)
            reduce(tensor, op, dst, group_dst, async_op)
            broadcast(tensor, src, group_src, async_op)
            broadcast_coalesced(tensors, src, group_src, async_op)
            gather(tensor, gather_list, dst, group_dst, async_op)
            scatter(tensor, scatter_list, src, group_src, async_op)
            all_gather(tensor_list, tensor, async_op)
            all_gather_single(output, input, async_op)
            all_gather_coalesced(outputs, inputs, async_op)
            reduce_scatter(output, input_list, op, async_op)
            reduce_scatter_single(output, input, op, async_op)
            reduce_scatter_coalesced(outputs, inputs, op, async_op)
            all_to_all(outputs, inputs, async_op)
            all_to_all_single(output, input, output_split_sizes, input_split_sizes, async_op)
            barrier(async_op)
            send(tensor, tag, dst, group_dst, async_op)
            recv(tensor, tag, src, group_src, async_op): blocking, it returns the global sender
            recv_at_most: as recv, but it also takes fewer bytes or another dtype
            start_transfers([(op, tensor, tag, peer, group_peer), ...]) -> handles: all or none
            batch_isend_irecv(p2p_op_list, group): the same, for our P2POps that name it or None
            all_gather_bytes(frame, name) -> list[bytes]: an all_gather_single of uint8, never off
        """
    @staticmethod
    def c10d_method(
        name: str, general: Callable[..., Any], bridge: Any, handle: type, finished: type, /
    ) -> Callable[..., Any] | None:
        """The process group's method of that name, if there is one for this torch.

        It runs the entry that `bridge.state.gate` holds. It returns `finished()` for a blocking
        call, and else `handle()` with `_pending` and `_bridge` set.
        It passes on to `general` what that entry does not take, any call with a timeout or under
        the profiler, an async one while `bridge.batch` is not None, and an async all-reduce of
        shape (1,).
        """
    def is_idle(self) -> bool:
        """Whether `drain` would not block."""
    def drain(self) -> None:
        """Finishes the async collectives. It does not raise their failure."""
    def settle(self, start: int, end: int, writes: bool, /) -> None:
        """The same, up to the last one that writes to these addresses, or with `writes`, reads."""
    def waits(self) -> list[tuple[str, float, list[int]]]:
        """Each call that sleeps until a peer comes, its seconds, and the absent group ranks."""
    def seconds_waited(self) -> float:
        """The time that all its collectives so far have spent waiting for peers."""
    def open_block(self) -> None:
        """While `blocks` has one entry, this thread's blocking collectives are now queued."""
    def take_block(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Stops the queuing, and returns each queued op with its arguments, lists as tuples."""
    def run_block(self, results: list[Any], async_op: bool, /) -> Pending | None:
        """Stops the queuing, and runs the calls with the exchanges of the framework's blocks.

        It adds their tensors to `results`, and returns None if they are over.
        """
    def wait_for_sends(self, seconds: float, /) -> None: ...
