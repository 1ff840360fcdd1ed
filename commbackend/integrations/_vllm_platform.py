"""vLLM's CPU platform, with commbackend in place of its shared memory and of Gloo."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

from .._api.functions import inference_all_reduce
from .._base.errors import ConfigError

# vLLM swallows what an entry point raises, but not what this import does.
if (_default := cpu_platform_plugin()) is None:
    raise ConfigError("VLLM_PLUGINS names commbackend, which needs a build of vLLM for the CPU")
# With zentorch it is a subclass of CpuPlatform, whose kernels must stay.
_DefaultPlatform: Any = resolve_obj_by_qualname(_default)


class Platform(_DefaultPlatform):  # type: ignore[misc]
    dist_backend = "commbackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__name__}.Communicator"


class Communicator(CpuCommunicator):  # type: ignore[misc]
    """What it inherits calls torch.distributed on `device_group`, which is ours."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_tensor_dict = True  # or a pipeline's activations would go over Gloo

    def _all_group_ranks_share_shm_group_name(self) -> bool:
        return False  # so vLLM sets up no shared memory of its own

    def all_reduce(self, input_: Tensor) -> Tensor:
        inference_all_reduce(input_, group=self.device_group)
        return input_

    def send_tensor_dict(self, tensor_dict: dict[str, Tensor], dst: int) -> None:
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in tensor_dict.items()}
        dist.send_object_list([layout], group=self.device_group, group_dst=dst)
        for tensor in tensor_dict.values():
            self.send(tensor, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Tensor]:
        received: list[Any] = [None]
        dist.recv_object_list(received, group=self.device_group, group_src=src)
        layout: dict[str, tuple[torch.Size, torch.dtype]] = received[0]
        return {name: self.recv(shape, dtype, src) for name, (shape, dtype) in layout.items()}
