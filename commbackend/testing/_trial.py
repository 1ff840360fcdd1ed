"""One seeded use of an op: it makes the tensors, notes what they should become, and checks them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.arithmetic import ReduceOp, dtype_name
from .._group.backend import Backend
from .._runtime.work import Work
from ._placement import Placed, checksum, difference, unlike
from ._reference import Expected, reduce_ops
from ._samples import Samples, Shape, repeat


@dataclass
class Findings:
    """What one rank saw in one case. Nothing raises on a wrong value, so the ranks stay in step."""

    problems: list[str] = field(default_factory=list)
    #: Of the results that must be the same bits on every rank.
    checksums: dict[str, int] = field(default_factory=dict)
    #: The call that was begun last, for when it raises.
    latest: str = ""


class Trial:
    """`choices` gives the same draws on every rank. Layouts are drawn by each rank for itself."""

    def __init__(
        self,
        group: Backend,
        findings: Findings,
        seed: str,
        dtypes: Sequence[torch.dtype],
        max_bytes: int,
        tolerance: float,
        *,
        op: ReduceOp | None = None,
        shape: Shape | None = None,
        plain: bool = False,
    ) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.peers = range(group.size)
        self.choices = choices = random.Random(seed)
        self.dtype = choices.choice(dtypes)
        self.op = op or choices.choice(reduce_ops(self.dtype))
        self.is_async = choices.random() < 0.35
        self._findings, self._seed, self._shape = findings, seed, shape
        self._max_count = max(1, max_bytes // self.dtype.itemsize // group.size)
        flagged = choices.random() < 0.25  # negating a NaN can change its other bits
        self._tolerance = tolerance
        odd_floats = group.device.type == "cpu" and not flagged and not tolerance
        self.samples = Samples(choices, self.dtype, odd_floats, lossy=bool(tolerance))
        traits = {"strided", "parameter", "inference", *["flagged"] * flagged}
        self._traits = frozenset(() if plain or has_lazy_tensors(group) else traits)
        self._layouts = random.Random(f"{seed}/{group.rank}")
        self._watched: list[tuple[str, Placed, Expected, bool]] = []
        self._works: list[Work] = []
        self._name = ""

    def shape(self, min_dims: int = 0) -> Shape:
        """Empty, 0-dim, with several dims, or flat and close to a power of two."""
        choices, lot = self.choices, self.choices.random()
        if self._shape is not None:
            shape = self._shape
        elif lot < 0.06:
            shape = choices.choice([(), (0,), (3, 0), (0, 2), (1,)])
        elif lot < 0.55:
            shape = tuple(choices.randint(1, 6) for _ in range(choices.randint(2, 5)))
        else:
            count = 2 ** choices.randint(3, 12) + choices.choice([-1, 0, 1, 7])
            shape = (min(count, self._max_count),)
        return (1,) * (min_dims - len(shape)) + shape

    def root(self, keyword: str) -> tuple[int, dict[str, Any]]:
        """A group rank, and one of the two ways to name it as `src` or `dst`."""
        root = self.choices.randrange(self.size)
        return root, self.naming(keyword, root)

    def naming(self, keyword: str, peer: int) -> dict[str, Any]:
        if self._layouts.random() < 0.7:
            return {keyword: self.group.ranks[peer]}
        return {f"group_{keyword}": peer}

    def values(self, shape: Shape) -> Tensor:
        return self.samples.to_move(shape)

    def terms(self, shape: Shape) -> tuple[Tensor, Expected]:
        """This rank's input to a reduction, and the result."""
        rows, expected = self.samples.to_reduce(shape, self.op, self.size)
        return repeat(rows[self.rank], shape), expected

    def input(self, values: Tensor) -> Tensor:
        """A tensor that must keep these values."""
        return self._place("an input", values, Expected(values), False)

    def output(self, expected: Tensor | Expected) -> Tensor:
        expected = Expected(expected) if isinstance(expected, Tensor) else expected
        return self._place("an output", unlike(expected.values), self._loosen(expected), False)

    def in_place(self, values: Tensor, expected: Expected, everywhere: bool = False) -> Tensor:
        """`everywhere`: all the ranks must end with the same bits."""
        return self._place("the tensor", values, self._loosen(expected), everywhere)

    def call(self, name: str, *args: Any, reduces: bool = False, **keywords: Any) -> None:
        """Runs the group's collective of that name, blocking or not."""
        self.begin(name, reduces)
        keywords |= {"op": self.op} if reduces else {}
        work = getattr(self.group, name)(*args, **keywords, async_op=self.is_async)
        self.require(isinstance(work, Work) == self.is_async, f"it returned {work!r}")
        if isinstance(work, Work):
            self.wait_later([work])

    def begin(self, name: str, reduces: bool = False) -> None:
        facts = [*[self.op.name] * reduces, dtype_name(self.dtype), *["async"] * self.is_async]
        self._findings.latest = self._name = f"{name}({', '.join(facts)})"

    def wait_later(self, works: Sequence[Work]) -> None:
        self._works.extend(works)

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            self._findings.problems.append(f"{self._name}: {problem}")

    def verify(self) -> None:
        self._findings.latest = self._name
        for work in self._works:
            self.require(work.wait() is True, "wait() did not return True")
        for index, (role, placed, expected, everywhere) in enumerate(self._watched):
            values, problem = placed.read()
            if problem := problem or difference(values, expected):
                self.require(False, f"in {role} ({placed}), {problem}")
            if everywhere:
                label = f"{self._name}, trial {self._seed}/{index} on {list(self.group.ranks)}"
                self._findings.checksums[label] = checksum(values)

    def _loosen(self, expected: Expected) -> Expected:
        values, slack = expected
        if not self._tolerance or not (values.is_floating_point() or values.is_complex()):
            return expected
        magnitude = values.abs() if values.is_complex() else values.double().abs()
        return Expected(values, self._tolerance * (1 + magnitude) + (0 if slack is None else slack))

    def _place(self, role: str, values: Tensor, expected: Expected, everywhere: bool) -> Tensor:
        placed = Placed(values, self.group.device, self._layouts, self._traits)
        self._watched.append((role, placed, expected, everywhere))
        return placed.tensor


def has_lazy_tensors(group: Backend) -> bool:
    """Such tensors have no strides, and their ranks must all build the same graph."""
    return group.async_mode == "inline" and group.device.type != "cpu"


def part(expected: Expected, index: int | slice) -> Expected:
    values, slack = expected
    return Expected(values[index], None if slack is None else slack[index])
