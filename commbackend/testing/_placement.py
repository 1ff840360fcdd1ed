"""Puts values into memory in the ways that users' tensors come, and checks that memory later."""

import contextlib
import ctypes
import random
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from ._reference import COMPLEX, FLOATS, Expected, widen

_GUARD = 1  # every byte outside the view; valid in each dtype, bool included
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Placed:
    """`tensor` holds `values`, as a view into a larger block of memory on `device`."""

    def __init__(
        self, values: Tensor, device: torch.device, choices: random.Random, traits: frozenset[str]
    ) -> None:
        """`traits` are those that it may take: strided, flagged, parameter and inference."""
        self._choices, self._traits, self._names = choices, traits, ["contiguous"]
        dtype, shape = values.dtype, values.shape
        order, step, padding = list(range(values.dim())), 1, 0
        if order and self._takes("strided", 0.45):
            choices.shuffle(order)  # this includes the channels-last formats
            step, padding = choices.choice([(1, 0), (1, 3), (2, 0), (3, 1)])
            self._names = [f"dims in order {order}, step {step}, row padding {padding}"]
        strides, reach = [0] * len(order), step
        for dim in reversed(order):
            strides[dim] = reach
            reach = reach * max(shape[dim], 1) + padding
        offset = choices.choice([0, 1, 3, 16]) if "strided" in traits else 0
        length = offset + reach + 16 if "strided" in traits else max(values.numel(), 1)
        self._view: Callable[[Tensor], Tensor] = lambda memory: memory.as_strided(
            shape, strides, offset
        )
        self._flag: Callable[[Tensor], Tensor] = lambda tensor: tensor
        if dtype in FLOATS + COMPLEX and self._takes("flagged", 0.5):
            self._flag = torch.conj if dtype.is_complex else torch._neg_view
            self._names.append("lazily conjugated" if dtype.is_complex else "lazily negated")
        inference = self._takes("inference", 0.15)
        with torch.inference_mode() if inference else contextlib.nullcontext():
            memory = torch.full((length * dtype.itemsize,), _GUARD, dtype=torch.uint8, device="cpu")
            memory = memory.view(dtype)
            self._view(memory).copy_(self._flag(values))
            self._memory = memory.to(device)
            self.tensor = self._flag(self._view(self._memory))
        if inference:
            self._names.append("inference tensor")
        elif dtype in FLOATS + COMPLEX and self._takes("parameter", 0.15):
            self.tensor = torch.nn.Parameter(self.tensor)
            self._names.append("parameter")
        self._shape = shape

    def __str__(self) -> str:
        return f"shape {tuple(self._shape)}, {', '.join(self._names)}"

    def _takes(self, trait: str, chance: float) -> bool:
        return trait in self._traits and self._choices.random() < chance

    def read(self) -> tuple[Tensor, str | None]:
        """Its values now, and what is wrong with its memory, if anything."""
        memory = _to_host(self._memory)
        raw = memory.view(torch.uint8)
        values = torch.empty(self._shape, dtype=memory.dtype, device="cpu")
        values.copy_(self._flag(self._view(memory)))
        if self.tensor.shape != self._shape:
            return values, f"its shape became {tuple(self.tensor.shape)}"
        if memory.dtype == torch.bool and raw.max() > 1:
            return values, "a bool's byte is neither 0 nor 1"
        self._view(memory).copy_(raw.new_full((memory.itemsize,), _GUARD).view(memory.dtype)[0])
        intact = raw.min() == _GUARD and raw.max() == _GUARD
        return values, None if intact else "memory outside the view was written"


def _to_host(memory: Tensor) -> Tensor:
    if memory.device.type == "xla" and memory.dtype == torch.complex128:
        # torch-xla's own copy drops the imaginary parts.
        return torch.view_as_complex(torch.view_as_real(memory).cpu())
    return memory.to("cpu", copy=True)


def difference(got: Tensor, expected: Expected) -> str | None:
    """Says where `got` is wrong, if it is."""
    want, slack = expected
    if not got.numel() or torch.equal(_words(got), _words(want)):
        return None
    if slack is None:
        wrong = _words(got) != _words(want)
    else:
        a, b = (widen(tensor).reshape(got.numel(), -1) for tensor in (got, want))
        wrong = ~((a == b) | (a.isnan() & b.isnan()) | ((a - b).abs() <= slack.reshape(-1, 1)))
    places = wrong.view(got.numel(), -1).any(1).nonzero()
    if not len(places):
        return None
    first = int(places[0])
    found, right = (tensor.reshape(-1)[first].item() for tensor in (got, want))
    return f"element {first} is {found}, not {right} ({len(places)} of {got.numel()} are wrong)"


def unlike(values: Tensor) -> Tensor:
    """What an output holds beforehand, so that an element that is never written shows."""
    if values.dtype == torch.bool:
        return ~values
    if not values.numel():
        return values
    return (_words(values).view(torch.uint8) ^ 0x55).view(values.dtype).view(values.shape)


def checksum(values: Tensor) -> int:
    """Of a contiguous tensor's bytes."""
    return zlib.crc32(ctypes.string_at(values.data_ptr(), values.nbytes))


def _words(tensor: Tensor) -> Tensor:
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(_WORDS[min(tensor.itemsize, 8)])
