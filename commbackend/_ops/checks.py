"""Checks of a call's local arguments. They all run before anything is sent or written."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.arithmetic import ReduceOp, as_reduce_op, dtype_name, meaningful_ops, premultiplier
from .._base.buffers import as_tensor, is_buffer
from .._base.dense import ABOVE_OFFSETS, PLAIN_TENSORS, is_freed, share_elements
from .._base.errors import UnsupportedError
from .._base.values import Timeout, as_integer, parse_duration
from .primitives import Primitives

T = TypeVar("T")
_MAX_TAG = 2**31 - 3  # transports with 31-bit tags need two of their own


class Checks:
    """The checks for calls of the op `name` on `group`, which has `transports` by device type."""

    __slots__ = ("_backend_name", "_cpu_transport", "_transports", "group", "name")

    def __init__(
        self, group: Primitives, name: str, transports: Mapping[str, Primitives], backend_name: str
    ) -> None:
        self.group, self.name = group, name
        self._transports, self._backend_name = transports, backend_name
        self._cpu_transport = transports.get("cpu")

    def problem(self, text: str) -> str:
        return f"{self.name} on rank {self.group.ranks[self.group.rank]}: {text}"

    def tensor(self, value: Any, label: str, written: bool = False) -> Tensor:
        """The tensor itself, or one over the memory of a NumPy array or another DLPack buffer."""
        kind = type(value)
        if kind not in PLAIN_TENSORS:
            if is_buffer(value):
                try:
                    return as_tensor(value, written)
                except (TypeError, ValueError) as error:
                    raise type(error)(self.problem(f"{label} is {error}")) from None
            if not isinstance(value, Tensor):
                raise TypeError(self.problem(f"{label} must be a tensor, not {kind.__name__}"))
            if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                text = f"{label} is a {kind.__name__}, which has no memory of its own; unwrap it"
                raise TypeError(self.problem(text))
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(self.problem(f"{label} is sparse, nested or quantized; make it dense"))
        if not (value.is_cpu and value.data_ptr() > ABOVE_OFFSETS) and is_freed(value):
            raise ValueError(self.problem(f"{label} has no memory: its storage was freed"))
        return value  # type: ignore[no-any-return]

    def sequence(self, values: Any, label: str) -> Sequence[Any]:
        if not isinstance(values, (list, tuple)):
            raise TypeError(self.problem(f"{label} must be a list, not {type(values).__name__}"))
        return values

    def per_rank(self, values: Any, label: str) -> Sequence[Any]:
        if len(self.sequence(values, label)) != self.group.size:
            text = f"{label} has {len(values)} entries, but the group has {self.group.size} ranks"
            raise ValueError(self.problem(text))
        return values  # type: ignore[no-any-return]

    def root_list(self, values: Any, label: str, root: int) -> Sequence[Any]:
        """A list with an entry per rank on the root, and nothing elsewhere."""
        if self.group.rank == root:
            if values is None:
                raise ValueError(self.problem(f"the root must pass {label}"))
            return self.per_rank(values, label)
        if values is not None and len(self.sequence(values, label)):
            text = f"only the root, rank {self.group.ranks[root]}, passes {label}"
            raise ValueError(self.problem(text))
        return []

    def tensors(self, values: Any, label: str, written: bool = False) -> list[Tensor]:
        entry = f"each entry of {label}"
        return [self.tensor(value, entry, written) for value in self.sequence(values, label)]

    def same_dtype(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor.dtype != tensors[0].dtype:
                names = f"{dtype_name(tensors[0].dtype)} and {dtype_name(tensor.dtype)}"
                raise ValueError(self.problem(f"the tensors must have one dtype, not {names}"))

    def rank_tensors(self, values: Any, label: str, own: Tensor, written: bool) -> list[Tensor]:
        """One tensor per rank, of which this rank's is like `own`."""
        tensors = self.tensors(self.per_rank(values, label), label, written)
        self.same_dtype([own, *tensors])
        self._same_shape(tensors[self.group.rank], f"{label}[{self.group.rank}]", own)
        return tensors

    def root_tensors(
        self, values: Any, label: str, root: int, own: Tensor, written: bool
    ) -> list[Tensor]:
        """On the root, one tensor like `own` per rank."""
        tensors = self.tensors(self.root_list(values, label, root), label, written)
        self.same_dtype([own, *tensors])
        for index, tensor in enumerate(tensors):
            self._same_shape(tensor, f"{label}[{index}]", own)
        return tensors

    def _same_shape(self, tensor: Tensor, label: str, own: Tensor) -> None:
        """Dims of size 1 do not count, and a flat tensor matches any shape of its size."""
        if tensor.shape != own.shape:
            dims = [[size for size in t.shape if size != 1] for t in (tensor, own)]
            if tensor.numel() != own.numel() or (dims[0] != dims[1] and min(map(len, dims)) > 1):
                text = f"{label} has shape {tuple(tensor.shape)}, but {tuple(own.shape)} is needed"
                raise ValueError(self.problem(text))

    def wholes_of(
        self, wholes: list[Tensor], label: str, parts: list[Tensor], parts_label: str
    ) -> None:
        if len(wholes) != len(parts):
            text = f"{label} has {len(wholes)} entries, but {parts_label} has {len(parts)}"
            raise ValueError(self.problem(text))
        for index, (whole, part) in enumerate(zip(wholes, parts, strict=True)):
            self.whole_of(whole, f"{label}[{index}]", part, f"{parts_label}[{index}]")

    def whole_of(self, whole: Tensor, label: str, part: Tensor, part_label: str) -> None:
        """`whole` holds one `part` per rank: joined on dim 0, stacked, or either of them flat."""
        self.same_dtype((whole, part))
        size, shape = self.group.size, tuple(part.shape)
        stacked = (size, *shape)
        joined = (size * shape[0], *shape[1:]) if shape else stacked
        flat = whole.dim() <= 1 or part.dim() <= 1
        if whole.shape not in (joined, stacked) and not (
            flat and whole.numel() == size * part.numel()
        ):
            text = (
                f"{label} has shape {tuple(whole.shape)}, but {size} ranks with {shape} each "
                f"need {joined} or {stacked}"
            )
            raise ValueError(self.problem(text))

    def all_to_all_splits(
        self, output: Tensor, output_sizes: Any, input: Tensor, input_sizes: Any
    ) -> tuple[list[int], list[int]] | None:
        """The element counts to receive and to send, or None where no sizes were given."""
        if output_sizes is None is input_sizes:
            shape = input.shape
            if shape and shape == output.shape and not shape[0] % self.group.size:
                return None
        receive = self._split(output_sizes, "output_split_sizes", output)
        send = self._split(input_sizes, "input_split_sizes", input)
        rank = self.group.rank
        if receive[rank] != send[rank]:
            text = f"it would send itself {send[rank]} elements, but receive {receive[rank]}"
            raise ValueError(self.problem(text))
        given = any(sizes is not None and len(sizes) for sizes in (output_sizes, input_sizes))
        return (receive, send) if given else None

    def _split(self, sizes: Any, label: str, tensor: Tensor) -> list[int]:
        size, rows = self.group.size, len(tensor) if tensor.dim() else 1
        if hasattr(sizes, "tolist"):
            sizes = sizes.tolist()
        if sizes is None or not len(self.sequence(sizes, label)):
            if rows % size:
                text = f"{rows} rows do not divide among {size} ranks; pass {label}"
                raise ValueError(self.problem(text))
            return [tensor.numel() // size] * size
        sizes = [self.integer(value, label) for value in self.per_rank(sizes, label)]
        if min(sizes) < 0 or sum(sizes) != rows:
            raise ValueError(self.problem(f"{label} {sizes} must add up to the {rows} rows"))
        return [count * (tensor.numel() // max(rows, 1)) for count in sizes]

    def writable(self, tensors: Sequence[Tensor]) -> None:
        if share_elements(tensors):
            text = "elements to be written share memory (an expanded or repeated tensor); clone it"
            raise ValueError(self.problem(text))

    def reduce_op(self, op: Any, tensors: Sequence[Tensor]) -> tuple[ReduceOp, Any]:
        """The op, and the factor by which PREMUL_SUM scales the inputs, or None."""
        checked, factor = op, None
        if type(op) is not ReduceOp:
            factor = premultiplier(op)
            checked = self._parsed(as_reduce_op, op) if factor is None else ReduceOp.SUM
            if factor is not None and not all(tensor.is_floating_point() for tensor in tensors):
                raise TypeError(self.problem("PREMUL_SUM takes floating-point tensors"))
        for tensor in tensors:
            valid = meaningful_ops(tensor.dtype)
            if checked not in valid:
                text = f"{checked.name} has no meaning for {dtype_name(tensor.dtype)}"
                names = ", ".join(op.name for op in valid) or "none"
                raise TypeError(self.problem(f"{text}; its ops are: {names}"))
        return checked, factor

    def integer(self, value: Any, label: str) -> int:
        return value if type(value) is int else self._parsed(as_integer, value, label)

    def seconds(self, timeout: Timeout) -> float:
        return self._parsed(parse_duration, timeout)

    def _parsed(self, parse: Callable[..., T], *arguments: Any) -> T:
        try:
            return parse(*arguments)
        except (TypeError, ValueError) as error:
            raise type(error)(self.problem(str(error))) from None

    def peer(self, label: str, rank: Any, group_rank: Any, default: int | None = None) -> int:
        """The group rank that `src` or `group_src` (or the same for `dst`) names."""
        group = self.group
        if type(rank) is int and group_rank is None and rank in group.ranks:
            return group.ranks.index(rank)
        if rank is not None and group_rank is not None:
            raise ValueError(self.problem(f"pass {label} or group_{label}, not both"))
        if group_rank is not None:
            group_rank = self.integer(group_rank, f"group_{label}")
            if not 0 <= group_rank < group.size:
                text = f"group_{label} is {group_rank}, but the group has {group.size} ranks"
                raise ValueError(self.problem(text))
            return group_rank  # type: ignore[no-any-return]
        if rank is None and default is None:
            raise ValueError(self.problem(f"pass {label} or group_{label}"))
        rank = self.integer(default if rank is None else rank, label)
        if rank not in group.ranks:
            text = f"{label} is rank {rank}, but the group's ranks are {list(group.ranks)}"
            raise ValueError(self.problem(text))
        return group.ranks.index(rank)

    def tag(self, tag: Any) -> int:
        checked = self.integer(tag, "tag")
        if not 0 <= checked <= _MAX_TAG:
            raise ValueError(self.problem(f"tag must be from 0 to {_MAX_TAG}, not {tag}"))
        return checked

    def transport(self, tensors: Sequence[Tensor]) -> Primitives:
        """The backend that serves the tensors' device, or the group's own if there are none."""
        for tensor in tensors:
            if not tensor.is_cpu:
                break
        else:
            if not tensors:
                return self._transports[self.group.device.type]
            if self._cpu_transport is not None:
                return self._cpu_transport
        device = tensors[0].device
        for tensor in tensors:
            if tensor.device != device:
                text = f"the tensors must be on one device, not on {device} and {tensor.device}"
                raise ValueError(self.problem(text))
        if (transport := self._transports.get(device.type)) is None:
            text = f"{self._backend_name} takes {' and '.join(self._transports)} tensors"
        elif device.type == transport.device.type and transport.device.index not in (
            None,
            device.index,
        ):
            text = f"this rank is bound to {transport.device}"
        else:
            return transport
        raise ValueError(self.problem(f"the tensor is on {device}, but {text}"))

    def supported(self, transport: Primitives, feature: str) -> None:
        if feature in transport.unsupported:
            raise UnsupportedError(self.problem(transport.unsupported[feature]))


class ChecksByName(dict[str, Checks]):
    """A group's checks, by the name that a call has in messages. Each is made on first use."""

    def __init__(
        self, group: Primitives, transports: Mapping[str, Primitives], backend_name: str
    ) -> None:
        self._group, self._transports, self._backend_name = group, transports, backend_name

    def __missing__(self, name: str) -> Checks:
        return self.setdefault(
            name, Checks(self._group, name, self._transports, self._backend_name)
        )
