"""vLLM's CPU communicator on commbackend. It can be imported only once there is a platform."""

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from .._api.functions import inference_all_reduce


class Communicator(CpuCommunicator):  # type: ignore[misc]
    """What it inherits calls torch.distributed on `device_group`, which is ours."""

    def _all_group_ranks_share_shm_group_name(self) -> bool:
        return False  # so vLLM sets up no shared memory of its own

    def all_reduce(self, input_: Tensor) -> Tensor:
        inference_all_reduce(input_, group=self.device_group)
        return input_
