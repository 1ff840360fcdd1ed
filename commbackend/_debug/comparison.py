"""Debug mode: the ranks compare each collective before any of them runs it."""

import dataclasses
import hashlib
import math
import os
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._base.agreement import mismatch
from .._base.arithmetic import dtype_name
from .._base.errors import CommError, MismatchError, PeerError, name_ranks
from .._base.sites import call_site
from .._group.exchange import Exchange
from .._group.state import state_of
from .._ops.call import Call
from .._ops.moves import ALL_TO_ALL_SINGLE
from .._ops.primitives import Primitives
from .._runtime.observers import Ending, Observer
from . import steps
from .blame import first_not_finite
from .in_flight import WriteDetector

Shape = tuple[int, ...]

# A comparison opens with a digest from each rank. This one asks for the whole signatures.
_NO_DIGEST = bytes(16)


@dataclasses.dataclass
class Signature:
    """What one rank says about its call."""

    text: str
    #: What must be the same on every rank, by the name that a message gives it. None fits all.
    facts: dict[str, object]
    #: Where sizes may differ by rank: what it sends to each one, and expects from each one.
    sends: Sequence[Shape] = ()
    expects: Sequence[Shape] = ()
    #: Whether it takes data in another shape than was sent, so that only sizes need fit.
    reshapes: bool = False
    site: str | None = None
    not_finite: str | None = None

    def digest(self) -> bytes:
        if self.sends or self.not_finite:
            return _NO_DIGEST
        return hashlib.blake2b(repr(self.facts).encode(), digest_size=len(_NO_DIGEST)).digest()


class DebugChecks(Observer):
    def __init__(self, compare_sites: bool, check_finite: bool) -> None:
        self._compare_sites, self._check_finite = compare_sites, check_finite
        self._signatures: weakref.WeakKeyDictionary[Call, Signature] = weakref.WeakKeyDictionary()
        self._writes = WriteDetector()
        if check_finite:
            steps.count()

    def admit(self, group: Primitives, call: Call, deferred: bool) -> bool:
        self._signatures[call] = signature = _sign(group, call)
        signature.site = site = call_site(sys._getframe())
        if site and self._compare_sites:  # hosts can keep the same program in different folders
            signature.facts["call site"] = os.path.basename(site)
        # How a block fuses depends on all its calls, which the ranks have yet to compare.
        call.may_fuse = False
        if deferred and not (call.is_wrapped or state_of(group).open_queue()):
            self._writes.watch(call, site)
        return True

    def begin(self, group: Primitives, call: Call) -> Ending | None:
        self._check(group, call)
        return self._writes.begin(call, group.ranks[group.rank])

    def _check(self, group: Primitives, call: Call) -> None:
        signature = self._signatures.pop(call)
        if self._check_finite and not call.off:
            signature.not_finite = first_not_finite(call.sent)
        if call.family == "p2p":
            return _judge(group, {group.ranks[group.rank]: signature})
        # With a backend per device, the ranks may even disagree on which one a call is for.
        state = state_of(group)
        if call.transport is (host := state.checks[call.name].transport([])):
            return _compare(group, signature)
        state.engines[host].run(_compare, group, signature)


def _sign(group: Primitives, call: Call) -> Signature:
    facts: dict[str, object] = {"op": call.name}
    if call.internal:  # its sizes come from an exchange that has its own checks
        return Signature(f"{call.name}()", facts)
    tensors = call.outputs if call.family == "scatter" else call.inputs or call.outputs
    root = call.global_root
    queue = state_of(group).open_queue()
    place = sum(queued.family != "p2p" for queued in queue.calls) + 1 if queue else 0
    sends, expects = _parts(group, call)
    dtypes = [dtype_name(tensor.dtype) for tensor in (tensors[:1] if sends else tensors)]
    shapes = [_shape(tensor) for tensor in tensors]
    facts |= {
        "reduce op": call.reduce_op,
        "root": root,
        "dtype": dtypes or None,
        "device": tensors[0].device.type if tensors else None,
        "shape": None if sends or not shapes else shapes,
        "switch": call.off,
        "coalescing block": place,
    }
    if call.op is ALL_TO_ALL_SINGLE:
        facts["use of split sizes"] = bool(sends)
        facts["row shape"] = shapes[0][1:] if tensors[0].numel() else None
    words = [call.reduce_op.name] if call.reduce_op else []
    words += dict.fromkeys(dtypes)
    words += [f"shape {_abridge(shapes)}"] if shapes else []
    words += [f"on {tensors[0].device.type}"] if tensors and not tensors[0].is_cpu else []
    words += [] if root is None else [f"{'peer' if call.family == 'p2p' else 'root'} {root}"]
    text = f"{call.name}({', '.join(words)})"
    text += ", switched off" if call.off else ""
    text += f", call {place} of a coalescing block" if place else ""
    reshapes = bool(sends) and sends[group.rank] != expects[group.rank]
    return Signature(text, facts, sends, expects, reshapes)


def _parts(group: Primitives, call: Call) -> tuple[Sequence[Shape], Sequence[Shape]]:
    if call.op is ALL_TO_ALL_SINGLE:
        expected, sent = call.splits or ([], [])
        return [(count,) for count in sent], [(count,) for count in expected]
    if not call.op.uneven:
        return (), ()
    sends, expects = (
        [_shape(tensor) for tensor in tensors] * (group.size // len(tensors))
        for tensors in (call.inputs, call.outputs)
    )
    return sends, expects


def _shape(tensor: Tensor) -> Shape:
    return tuple(tensor.shape)


def _abridge(shapes: Sequence[Shape]) -> str:
    more = f" and {len(shapes) - 8} more" if len(shapes) > 8 else ""
    return " ".join(str(list(shape)) for shape in shapes[:8]) + more


class _DirectExchange(Exchange):
    """For a call whose turn has come already."""

    all_gather_bytes = Exchange.gather_frames

    def run(self, op: str, *arguments: Any) -> None:
        call = state_of(self.checks.group).check(op, *arguments, False, name=self.checks.name)
        with call.transport.eager():
            call.run()


def _compare(group: Primitives, own: Signature) -> None:
    state, digest = state_of(group), own.digest()
    exchange = _DirectExchange(state, "debug")
    digests = exchange.gather_frames(digest)
    if _NO_DIGEST in digests or len(set(digests)) > 1:
        payloads = exchange.open(own) or exchange.all_gather()
        _judge(group, dict(zip(group.ranks, map(pickle.loads, payloads), strict=True)))


def _judge(group: Primitives, signatures: Mapping[int, Signature]) -> None:
    if error := _mismatch(group, signatures) or _bad_values(group, signatures):
        state_of(group).health.fail_all(error)
        state_of(group).health.raise_if_failed()


def _mismatch(group: Primitives, signatures: Mapping[int, Signature]) -> CommError | None:
    differing = [
        name
        for name in dict.fromkeys(name for each in signatures.values() for name in each.facts)
        if len({repr(each.facts.get(name)) for each in signatures.values()} - {"None"}) > 1
    ]
    misfits = [] if "op" in differing else list(_misfits(signatures))
    if not differing and not misfits:
        return None
    aspects = ["op"] if "op" in differing else differing + ["sizes"] * bool(misfits)
    heading = f"a call on group {group.group_name!r} differs between ranks in {', '.join(aspects)}"
    error = mismatch(heading, list(signatures), map(_located, signatures.values()))
    lines = [str(error), *misfits[:8]]
    if aspects == ["call site"]:
        lines.append("If that is intended, set COMMBACKEND_DEBUG_SITES=0 or debug_sites=false.")
    return MismatchError("\n  ".join(lines), error.ranks)


def _misfits(signatures: Mapping[int, Signature]) -> Iterator[str]:
    if not all(signature.sends for signature in signatures.values()):
        return
    for source, (sender_rank, sender) in enumerate(signatures.items()):
        for target, (receiver_rank, receiver) in enumerate(signatures.items()):
            sent, expected = sender.sends[target], receiver.expects[source]
            any_shape = sender.reshapes or receiver.reshapes or 0 in sent
            if sent != expected and not (any_shape and math.prod(sent) == math.prod(expected)):
                yield (
                    f"rank {sender_rank} sends {list(sent)} to rank {receiver_rank}, "
                    f"which expects {list(expected)}"
                )


def _bad_values(group: Primitives, signatures: Mapping[int, Signature]) -> CommError | None:
    ranks = [rank for rank, signature in signatures.items() if signature.not_finite]
    if not ranks:
        return None
    first = signatures[ranks[0]]
    others = f"\n  so did {name_ranks(ranks[1:])}" if ranks[1:] else ""
    return PeerError(
        f"rank {ranks[0]} passed a value that is not finite on group {group.group_name!r}: "
        f"{first.not_finite}\n  in {_located(first)}{others}",
        ranks,
    )


def _located(signature: Signature) -> str:
    return f"{signature.text} at {signature.site}" if signature.site else signature.text
