"""The part of `Backend` that moves picklable objects."""

from collections.abc import Sequence
from pickle import loads
from typing import Any, TypeVar

import torch

from .exchange import Exchange, all_gather_pickles
from .membership import Membership

T = TypeVar("T")


class ObjectCollectives(Membership):
    """With `weights_only`, which all ranks pass alike, they load only what torch deems safe."""

    def broadcast_object_list(
        self,
        object_list: list[Any],
        src: int | None = None,
        device: torch.device | None = None,
        group_src: int | None = None,
        weights_only: bool = False,
    ) -> None:
        """Replaces the entries of `object_list` with the source's. `device` is not needed."""
        exchange = Exchange(self._commbackend, "broadcast_object_list", weights_only)
        root = exchange.checks.peer("src", src, group_src, default=0)
        count = len(exchange.checks.sequence(object_list, "object_list"))
        small = exchange.open(object_list if self.rank == root else None, root, count)
        payload = small[root] if small else exchange.broadcast(root)
        if self.rank != root:
            object_list[:] = exchange.loads(payload)

    def all_gather_object(
        self, object_list: list[Any], obj: Any, weights_only: bool = False
    ) -> None:
        """Fills `object_list` with every rank's `obj`."""
        if type(object_list) is not list or len(object_list) != self.size:
            self._commbackend.checks["all_gather_object"].per_rank(object_list, "object_list")
        if weights_only:
            exchange = Exchange(self._commbackend, "all_gather_object", weights_only)
            object_list[:] = map(exchange.loads, exchange.open(obj) or exchange.all_gather())
        else:
            object_list[:] = map(loads, all_gather_pickles(self._commbackend, obj))

    def gather_object(
        self,
        obj: Any,
        object_gather_list: list[Any] | None = None,
        dst: int | None = None,
        group_dst: int | None = None,
        weights_only: bool = False,
    ) -> None:
        """Fills the destination's `object_gather_list` with every rank's `obj`."""
        exchange = Exchange(self._commbackend, "gather_object", weights_only)
        root = exchange.checks.peer("dst", dst, group_dst, default=0)
        exchange.checks.root_list(object_gather_list, "object_gather_list", root)
        payloads = exchange.open(obj, root) or exchange.gather(root)
        if object_gather_list:
            object_gather_list[:] = map(exchange.loads, payloads)

    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Sequence[Any] | None = None,
        src: int | None = None,
        group_src: int | None = None,
        weights_only: bool = False,
    ) -> None:
        """Puts this rank's entry of the source's input list first in the output list."""
        exchange = Exchange(self._commbackend, "scatter_object_list", weights_only)
        checks = exchange.checks
        root = checks.peer("src", src, group_src, default=0)
        if not checks.sequence(scatter_object_output_list, "scatter_object_output_list"):
            raise ValueError(checks.problem("scatter_object_output_list needs room for one object"))
        objects = scatter_object_input_list if self.rank == root else None
        objects = checks.root_list(objects, "scatter_object_input_list", root)
        payloads: list[bytes] = []

        def lengths(objects: Sequence[Any], protocol: int) -> bytes:
            payloads.extend(exchange.dumps(each, protocol) for each in objects)
            return exchange.dumps([len(payload) for payload in payloads], protocol)

        small = exchange.open(objects, root, serialize=lengths)
        length = exchange.loads(small[root] if small else exchange.broadcast(root))[self.rank]
        incoming = [length * (peer == root) for peer in range(self.size)]
        received = exchange.all_to_all(incoming, payloads or [b""] * self.size)
        scatter_object_output_list[0] = exchange.loads(received[root])

    def send_object_list(
        self,
        object_list: list[Any],
        dst: int | None = None,
        device: torch.device | None = None,
        group_dst: int | None = None,
        use_batch: bool = False,
        weights_only: bool = False,
    ) -> None:
        """Sends the objects, with tag 0. Neither `device` nor `use_batch` is needed."""
        exchange = Exchange(self._commbackend, "send_object_list", weights_only)
        peer = exchange.checks.peer("dst", dst, group_dst)
        exchange.send(exchange.checks.sequence(object_list, "object_list"), peer)

    def recv_object_list(
        self,
        object_list: list[Any],
        src: int | None = None,
        device: torch.device | None = None,
        group_src: int | None = None,
        use_batch: bool = False,
        weights_only: bool = False,
    ) -> int:
        """Fills `object_list` from `src` or from any rank. Returns the sender's global rank."""
        exchange = Exchange(self._commbackend, "recv_object_list", weights_only)
        peer = None if src is None is group_src else exchange.checks.peer("src", src, group_src)
        count = len(exchange.checks.sequence(object_list, "object_list"))
        sender, payload = exchange.receive(count, peer)
        object_list[:] = exchange.loads(payload)
        return sender


def from_each_rank(group: ObjectCollectives, value: T) -> list[T]:
    values = [value] * group.size
    group.all_gather_object(values, value)
    return values
