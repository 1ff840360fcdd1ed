"""Collectives and tools for nested data: dicts of tensors, state dicts, metrics and objects."""

from ._broadcasting import broadcast, broadcast_from, copy_tensor_to_devices
from ._gathering import all_gather, gather, gather_to, pad_across_processes
from ._objects import broadcast_object_list, gather_object, gather_scalar
from ._parameters import gathered_parameters
from ._reducing import reduce
from ._structure import (
    TensorInformation,
    concatenate,
    convert_outputs_to_fp32,
    convert_to_fp32,
    copy_structure,
    find_batch_size,
    find_device,
    flatten_list,
    get_data_structure,
    get_shape,
    ignorant_find_batch_size,
    initialize_tensors,
    listify,
    pad_input_tensors,
    recursively_apply,
    send_to_device,
    slice_tensors,
)

__all__ = [
    "TensorInformation",
    "all_gather",
    "broadcast",
    "broadcast_from",
    "broadcast_object_list",
    "concatenate",
    "convert_outputs_to_fp32",
    "convert_to_fp32",
    "copy_structure",
    "copy_tensor_to_devices",
    "find_batch_size",
    "find_device",
    "flatten_list",
    "gather",
    "gather_object",
    "gather_scalar",
    "gather_to",
    "gathered_parameters",
    "get_data_structure",
    "get_shape",
    "ignorant_find_batch_size",
    "initialize_tensors",
    "listify",
    "pad_across_processes",
    "pad_input_tensors",
    "recursively_apply",
    "reduce",
    "send_to_device",
    "slice_tensors",
]
