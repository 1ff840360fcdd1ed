"""The base of our process groups, which costs a call less than a bare subclass of torch's."""

import torch.distributed as dist


class PythonGroup(dist.ProcessGroup):
    # torch's C++ looks for overrides under these names, several times in a call. pybind11 remembers
    # that there is none only if it finds one of its own functions.
    getRank, getSize = dist.ProcessGroup.rank, dist.ProcessGroup.size
    getGroupName = vars(dist.ProcessGroup)["group_name"].fget
    getGroupDesc = vars(dist.ProcessGroup)["group_desc"].fget
