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

def available_memory() -> int: ...
def carries(dtype: torch.dtype) -> bool: ...
def cpu_quota() -> tuple[int, float] | None:
    """The cgroup with the tightest quota, and that quota in cores."""

def create_memory_file(size: int, name: str, /) -> int: ...
def enter_worker() -> None: ...
def simd_levels() -> list[str]: ...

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

class Pin:
    """While it lives, the tensor's memory stays allocated, even if its storage is resized."""

    def __init__(self, tensor: Tensor, /) -> None: ...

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
    def group_source(self) -> int | None: ...
    def result(self) -> list[Tensor]:
        """The outputs, or the inputs if there are none."""
    def wait(self, seconds: float | None = None, /) -> bool:
        """False if the seconds ran out, and the call goes on. Raises the group's failure."""
    def done(self) -> bool:
        """Whether it has ended, well or badly. It does not block."""
    def hurry(self) -> None:
        """Has the core's thread run it now, for a caller that may never wait."""

class Group:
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
    def all_reduce(self, tensor: Any, op: Any, /) -> bool: ...
    def all_reduce_coalesced(self, tensors: Any, op: Any, /) -> bool: ...
    def broadcast(self, tensor: Any, global_root: Any, /) -> bool: ...
    def all_gather_single(self, output: Any, input: Any, /) -> bool: ...
    def reduce_scatter_single(self, output: Any, input: Any, op: Any, /) -> bool: ...
    def all_to_all_single(self, output: Any, input: Any, /) -> bool: ...
    def run(self, op: str, /, *arguments: Any) -> None:
        """A blocking collective, with the arguments of its entry less `async_op`."""
    def start(
        self, is_send: bool, tensor: Tensor, peer: int, tag: int, at_most: bool, /
    ) -> Pending: ...
    def skip(self) -> None: ...
    def allocate(self, size: int, /) -> HeapBlock | None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def add_symmetric(self, mapping: Mapping, /) -> None: ...
    def dead_ranks(self) -> list[int]: ...
    def abort(self, kind: type[CommError], message: str, ranks: Sequence[int], /) -> None: ...
    def close(self) -> None: ...

class NativePath:
    """Takes a call's raw arguments before the framework does, and looks the same to the peers."""

    def __init__(self, group: Group, /) -> None: ...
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
            all_gather_bytes(frame) -> list[bytes]: an all_gather_single of uint8, never off
        """
    @staticmethod
    def c10d_method(
        name: str, general: Callable[..., Any], bridge: Any, handle: type, done: Any, /
    ) -> Callable[..., Any] | None:
        """The process group's method of that name, if there is one for this torch.

        It runs the entry that `bridge.state.gate` holds, and returns `done` or a `handle`, which is
        a subclass of torch's Work, with `_pending` and `_bridge` set. A handle that nobody holds
        any more is used again. It shows an async all-reduce of one number to `bridge.keep_count`.
        It passes on to `general` what that entry does not take, any call with a timeout or under
        the profiler, and an async one while `bridge.batch` is not None.
        """
    def drain(self) -> None:
        """Finishes the async collectives. It does not raise their failure."""
    def settle(self, start: int, end: int, writes: bool, /) -> None:
        """The same, up to the last one that writes to these addresses, or with `writes`, reads."""
    def waits(self) -> list[tuple[str, float, list[int]]]:
        """Each call that sleeps until a peer comes, its seconds, and the absent group ranks."""
    def open_block(self) -> None:
        """While `blocks` has one entry, this thread's blocking collectives are now queued."""
    def take_block(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Stops the queuing, and returns each queued op with its arguments, lists as tuples."""
    def run_block(self, results: list[Any], async_op: bool, /) -> Pending | None:
        """Stops the queuing, and runs the calls with the exchanges of the framework's blocks.

        It adds their tensors to `results`, and returns None if they are over.
        """
    def wait_for_sends(self, seconds: float, /) -> None: ...
