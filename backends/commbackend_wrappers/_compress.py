"""`compress`: sums and means travel in a narrower float. All else stays exact."""

import torch
from torch import Tensor

from commbackend import ConfigError, ReduceOp
from commbackend.plugin import Wrapper, one_of

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), torch.float32),
}


def _parse_dtype(text: str) -> torch.dtype:
    return _DTYPES[one_of(*_DTYPES)(text.lower().removeprefix("torch."))]


class CompressBackend(Wrapper):
    option_parsers = {"dtype": _parse_dtype}  # noqa: RUF012

    def do_connect(self) -> None:
        self._dtype: torch.dtype = self.options.get("dtype", torch.bfloat16)
        if len(set(chosen := self.share(str(self._dtype)))) > 1:
            by_rank = dict(zip(self.ranks, chosen, strict=True))
            raise ConfigError(f"compress needs one dtype on all ranks, not {by_rank}")
        super().do_connect()

    def can_reduce(self, dtype: torch.dtype, op: ReduceOp) -> bool:
        if dtype.is_complex and op in (ReduceOp.SUM, ReduceOp.AVG):
            return False  # the framework then passes it as pairs of floats
        return self.inner.can_reduce(self._narrow(dtype, op), op)

    def do_all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        narrow = tensor.to(self._narrow(tensor.dtype, op))
        self.inner.do_all_reduce(narrow, op)
        tensor.copy_(narrow)

    def do_reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        narrow = tensor.to(self._narrow(tensor.dtype, op))
        self.inner.do_reduce(narrow, op, root)
        if self.rank == root:
            tensor.copy_(narrow)

    def do_reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        dtype = self._narrow(input.dtype, op)
        narrow = output if dtype == output.dtype else torch.empty_like(output, dtype=dtype)
        self.inner.do_reduce_scatter(narrow, input.to(dtype), op)
        output.copy_(narrow)

    def _narrow(self, dtype: torch.dtype, op: ReduceOp) -> torch.dtype:
        is_wider = dtype.is_floating_point and dtype.itemsize > self._dtype.itemsize
        return self._dtype if is_wider and op in (ReduceOp.SUM, ReduceOp.AVG) else dtype
