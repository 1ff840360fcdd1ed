"""SGLang's own plugin loader and groups. Its engine needs kernels that have no CPU package."""

import os
from unittest import mock

import torch
from job import report
from sglang.srt.plugins import load_plugins

load_plugins()
from sglang.srt.distributed import parallel_state as state  # noqa: E402
from sglang.srt.utils import device  # noqa: E402

rank, backend = int(os.environ["RANK"]), state.get_default_distributed_backend("cpu")
state.init_distributed_environment(2, rank, "env://", rank, backend)
group = state.init_model_parallel_group([[0, 1]], rank, backend, group_name="tp")
assert torch.distributed.get_backend(group.device_group) == backend
with mock.patch.object(device, "cpu_has_amx_support", return_value=True):
    assert state.is_shm_available(torch.bfloat16, 2, 2) == (backend == "gloo")

own = torch.randn(4, 8, generator=torch.Generator().manual_seed(rank)).bfloat16()
group.reduce_scatter_tensor(part := torch.empty_like(own[:2]), own)
results = [group.all_reduce(own.clone()), group.all_gather(part), group.broadcast(own.clone(), 1)]
report("sglang", own.tolist(), [result.tolist() for result in results])
torch.distributed.destroy_process_group()
