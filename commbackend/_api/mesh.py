"""Device meshes on the default world, for FSDP2 and tensor parallelism."""

import math
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from .._base.errors import UnsupportedError
from .._runtime.session import current
from .world import init


def init_device_mesh(
    shape: Sequence[int],
    mesh_dim_names: Sequence[str] | None = None,
    *,
    device_type: str | None = None,
) -> DeviceMesh:
    """Arranges the world's ranks in a torch DeviceMesh, calling `init` first if nobody has.

    Without `device_type`, the mesh is on the world's accelerator if it has one, else on the CPU.
    """
    if not isinstance(shape, Sequence) or not all(type(extent) is int for extent in shape):
        raise TypeError(f"shape must be a tuple of integers such as (2, 4), not {shape!r}")
    if isinstance(mesh_dim_names, str):
        raise TypeError(f"mesh_dim_names must be a tuple; write ({mesh_dim_names!r},)")
    world = current.session.world or init()
    if min(shape, default=0) < 1 or math.prod(shape) != world.size:
        raise ValueError(f"a mesh of shape {tuple(shape)} does not hold the {world.size} ranks")
    if not dist.is_initialized():
        raise UnsupportedError(
            "a device mesh needs torch.distributed, which has been destroyed, or cannot serve "
            "ranks that are threads of one process"
        )
    return device_mesh.init_device_mesh(
        device_type or max(world.device_types, key=lambda kind: kind != "cpu"),
        tuple(shape),
        mesh_dim_names=None if mesh_dim_names is None else tuple(mesh_dim_names),
    )
