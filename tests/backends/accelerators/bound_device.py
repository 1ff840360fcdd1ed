"""Makes torch build its groups as it does with a GPU, on a host that has none."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from commbackend._base.torch_internals import HAS_PYTHON_BACKENDS

DEVICE = torch.device("cuda", 0)


@contextlib.contextmanager
def as_with_a_gpu():
    """Within it, torch takes `DEVICE` as a `device_id`, and splits the groups of a mesh from the
    world. Tensors stay on the CPU."""
    accelerator = mock.patch.multiple(
        torch.accelerator,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        device_count=lambda: 1,
        is_available=lambda: True,
    )
    gloo = contextlib.nullcontext() if HAS_PYTHON_BACKENDS else _splittable_gloo()
    with accelerator, mock.patch.object(torch.cuda, "is_available", return_value=True), gloo:
        yield


@contextlib.contextmanager
def _splittable_gloo():
    """In older releases, Gloo's options cannot be copied as NCCL's can, and the parts of one split
    can fail to connect. As with NCCL, the result is a plain group that no helper has made."""

    def split_group(parent, ranks, timeout, group_name, **others):
        if parent.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"{group_name}{ranks}", parent.get_group_store())
        place = store, ranks.index(parent.rank()), len(ranks)
        group, gloo = dist.ProcessGroup(*place), dist.ProcessGroupGloo(*place, timeout)
        group._set_default_backend(group.BackendType.GLOO)
        for device in parent._device_types:
            group._register_backend(device, group.BackendType.GLOO, gloo)
        group._set_group_name(group_name)
        return group

    options = dist.ProcessGroupGloo._Options
    with (
        mock.patch.object(options, "__deepcopy__", create=True),
        mock.patch.object(dist.ProcessGroup, "split_group", split_group, create=True),
    ):
        yield
