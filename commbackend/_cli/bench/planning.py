"""Turns the flags into a list of cases, and refuses what cannot be run."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ... import CommError, ReduceOp
from ..._base.arithmetic import meaningful_ops
from ..._base.errors import unknown_name
from ..._setup.config import AUTO, parse_spec, split_on_commas
from ..._setup.registry import unavailable_reason
from ..._setup.selection import check_spec
from .. import machine
from ..usage import UsageError, parse_whole
from .collectives import COLLECTIVES, Case

DEFAULT_MIN_BYTES, DEFAULT_MAX_BYTES, DEFAULT_FACTOR = 8, 32 * 2**20, 4
MAX_CASES = 10_000
_PROCESS_BYTES = 100 * 2**20  # the least that a process with torch loaded takes for itself

# Each name with its other spellings: nccl-tests' and the usual short ones.
DTYPES = {
    "float32": ("float", "fp32", "f32"),
    "float16": ("half", "fp16", "f16"),
    "bfloat16": ("bf16",),
    "float64": ("double", "fp64", "f64"),
    "float8_e4m3fn": ("f8e4m3",),
    "float8_e5m2": ("f8e5m2",),
    "int8": (),
    "uint8": ("byte",),
    "int16": ("short",),
    "uint16": (),
    "int32": ("int",),
    "uint32": (),
    "int64": ("long",),
    "uint64": (),
    "bool": (),
    "complex64": ("cfloat",),
    "complex128": ("cdouble",),
}
OPS = {op.name.lower(): () for op in ReduceOp} | {"product": ("prod",), "avg": ("mean",)}


class Names(NamedTuple):
    """A flag's values. Under `all`, those that do not fit the other flags are left out."""

    values: Sequence[str]
    is_all: bool = False


def names(kind: str, valid: Mapping[str, Iterable[str]]) -> Callable[[str], Names]:
    """A parser of `all`, or of names between commas, in any case and with any word separator."""

    def squeeze(word: str) -> str:
        return re.sub(r"[\s_-]", "", word.lower()).removeprefix("torch.")

    spellings = {squeeze(word): name for name in valid for word in (name, *valid[name])}

    def parse(text: str) -> Names:
        if squeeze(text) == "all":
            return Names(list(valid), is_all=True)
        words = [word.strip() for word in text.split(",") if word.strip()] or [""]
        for word in words:
            if squeeze(word) not in spellings:
                raise ValueError(unknown_name(kind, word.lower(), [*valid, "all"]))
        return Names(list(dict.fromkeys(spellings[squeeze(word)] for word in words)))

    return parse


def parse_factor(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 1 < factor < math.inf:
        raise ValueError(f"{text!r} is not a number above 1")
    return factor


def parse_roots(text: str) -> list[int] | None:
    """Ranks in order, or None for `all`."""
    return None if text.strip().lower() == "all" else sorted(set(map(parse_whole, text.split(","))))


def backend_specs(words: Sequence[str]) -> list[str]:
    """The config strings, each known to be usable here.

    Commas join the devices of one config string. Where no device is named they can only mean a
    list, so 'shm,gloo' is two backends, and 'cpu:shm,cuda:nccl' is one.
    """
    try:
        specs = [spec for word in words for spec in _as_list(word)]
        for spec in specs:
            check_spec(spec)
            for choice in parse_spec(spec):
                if choice.name != AUTO and (reason := unavailable_reason(choice.name)):
                    raise UsageError(f"{choice.name} is unavailable: {reason}")
    except CommError as error:
        raise UsageError(str(error)) from None
    return list(dict.fromkeys(specs))


def _as_list(word: str) -> list[str]:
    try:
        entries = split_on_commas(word)
    except ValueError:
        return [word]  # `check_spec` says what is wrong
    if not entries or any(parse_spec(entry)[0].device for entry in entries):
        return [word.strip()]
    return entries


def sizes(least: int | None, most: int | None, step: int | None, factor: float | None) -> list[int]:
    if most is None:
        most = max(DEFAULT_MAX_BYTES, least or 0)
    if least is None:
        least = min(DEFAULT_MIN_BYTES, most)
    if least > most:
        raise UsageError(f"--minbytes ({least}) is above --maxbytes ({most})")
    if step == 0:
        raise UsageError("--stepbytes must be at least 1 byte")
    found, size = [], least
    while size <= most:
        found.append(size)
        _require_few(len(found))
        grown = min(size * (factor or DEFAULT_FACTOR), 2 * most + 1)
        size = size + step if step else max(size + 1, int(grown))
    return found


def cases(
    collectives: Names,
    dtypes: Names,
    ops: Names,
    roots: Sequence[int],
    sizes: Sequence[int],
    ranks: int,
) -> list[Case]:
    if roots[-1] >= ranks:
        raise UsageError(f"--root is {roots[-1]}, but the ranks are 0 to {ranks - 1}")
    found: dict[Case, None] = {}
    for name in collectives.values:
        collective = COLLECTIVES[name]
        if name in ("sendrecv", "ping_pong") and ranks == 1:
            if collectives.is_all:
                continue
            raise UsageError(f"{name} needs at least 2 ranks")
        if not collective.has_data:
            found[Case(name, None, None, None, 0, 0)] = None
            continue
        kinds = (
            _reductions(dtypes, ops) if collective.reduces else [(d, None) for d in dtypes.values]
        )
        own_roots: Sequence[int | None] = roots if collective.rooted else [None]
        for (dtype, op), root, size in itertools.product(kinds, own_roots, sizes):
            unit = getattr(torch, dtype).itemsize * (ranks if collective.divided else 1)
            count = max(1, size // unit)
            found[Case(name, dtype, op, root, count * unit, count)] = None
            _require_few(len(found))
    return list(found)


def require_memory(cases: Iterable[Case], local_ranks: int) -> None:
    buffers = max((case.bytes * COLLECTIVES[case.collective].buffers for case in cases), default=0)
    needed, memory = local_ranks * (buffers + _PROCESS_BYTES), machine.memory_bytes()
    if needed > memory:
        raise UsageError(
            f"{local_ranks} ranks need {machine.size_text(needed)} of memory, but this machine has "
            f"{machine.size_text(memory)}; lower --maxbytes or --ranks"
        )


def _reductions(dtypes: Names, ops: Names) -> list[tuple[str, str | None]]:
    pairs: list[tuple[str, str | None]] = []
    for dtype, op in itertools.product(dtypes.values, ops.values):
        valid = [meaningful.name.lower() for meaningful in meaningful_ops(getattr(torch, dtype))]
        if op in valid:
            pairs.append((dtype, op))
        elif not (dtypes.is_all or ops.is_all):
            raise UsageError(f"{op} has no meaning for {dtype}; its ops are: {', '.join(valid)}")
    return pairs


def _require_few(count: int) -> None:
    if count > MAX_CASES:
        raise UsageError(f"that is over {MAX_CASES} cases; take larger steps or a smaller range")
