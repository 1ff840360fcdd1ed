"""Says in the model's terms where a value that is not finite comes from.

A call shows only a flat bucket. So once one is found, the process's modules are searched.
"""

import gc
from collections.abc import Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._base.arithmetic import dtype_name
from .._base.dense import PLAIN_TENSORS, may_overlap
from . import steps

T = TypeVar("T")


def first_not_finite(tensors: Sequence[Tensor]) -> str | None:
    """As in "nan at index [0, 3] of the gradient of layers.2.weight, in step 7"."""
    for number, tensor in enumerate(tensors):
        if place := _locate(tensor):
            objects = gc.get_objects()
            which = f" of tensor {number}" if len(tensors) > 1 else ""
            counts = [steps.taken_by(each) for each in _instances(objects, Optimizer)]
            step = f", in step {max(counts) + 1}" if counts else ""
            return (_in_a_model(_instances(objects, Module), tensor) or place + which) + step
    return None


def _in_a_model(modules: list[Module], sent: Tensor) -> str | None:
    names: dict[Tensor, str] = {}
    parameter: Tensor
    replicated: list[Tensor] = []
    for module in modules:
        if not hasattr(module, "_modules"):  # it is still being built
            continue
        if isinstance(module, DistributedDataParallel):
            replicated += module.parameters()
            continue
        for name, parameter in module.named_parameters():  # the outermost module's is the longest
            names[parameter] = max(name, names.get(parameter, ""), key=len)
    for parameter, name in names.items():
        for tensor, role in ((parameter, "parameter"), (parameter.grad, "the gradient of")):
            if (
                _is_plain(tensor, sent)
                and may_overlap([tensor], [sent])
                and (at := _locate(tensor))
            ):
                return f"{at} of {role} {name}"
    # DDP copies gradients into its buckets. A NaN spreads backwards, so the last is its source.
    for parameter in reversed(replicated if sent.dim() == 1 else []):
        if _is_plain(parameter.grad, sent) and (at := _locate(parameter.grad)):
            return f"{at} of the gradient of {names.get(parameter, 'a parameter')}"
    return None


def _is_plain(tensor: Tensor | None, sent: Tensor) -> TypeGuard[Tensor]:
    if tensor is None or type(tensor) not in PLAIN_TENSORS:
        return False
    return tensor.layout is torch.strided and tensor.device == sent.device


def _locate(tensor: Tensor) -> str | None:
    # Packed 4-bit floats have neither NaN nor infinity.
    is_float = tensor.is_floating_point() and not dtype_name(tensor.dtype).endswith("_x2")
    if not (is_float or tensor.is_complex()):
        return None
    values = tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
    bad = ~torch.isfinite(values)
    if not bad.any():
        return None
    index = bad.nonzero()[0].tolist()
    return f"{values[tuple(index)].item()} at index {index}"


def _instances(objects: list[Any], kind: type[T]) -> list[T]:
    """Not by `isinstance`, which runs a proxy's own code."""
    return [each for each in objects if issubclass(type(each), kind)]
