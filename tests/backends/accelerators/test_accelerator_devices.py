"""Which device a rank takes, on a made-up host with four."""

from types import SimpleNamespace

import torch

import commbackend as cb
from commbackend_torch._devices import bind_device

# Each rank's current device and `device_id`, and the devices that they must end on.
CASES = {
    "nothing chosen": ([None, None], [None, None], [0, 1]),
    "only initialised": ([0, 0], [None, None], [0, 1]),
    "set_device": ([2, 3], [None, None], [2, 3]),
    "set_device, in reverse": ([1, 0], [None, None], [1, 0]),
    "device_id": ([2, 2], [3, 0], [3, 0]),
    "one device for both": ([2, 2], [None, None], [(0, 1), (0, 1)]),
}


def bind(world, current, device_id):
    def share(value):
        world.all_gather_object(values := [None, None], value)
        return values

    made_current = []
    torch.get_device_module = lambda kind: SimpleNamespace(
        is_initialized=lambda: current is not None,
        current_device=lambda: current,
        device_count=lambda: 4,
        get_device_properties=lambda index: SimpleNamespace(uuid=f"GPU-{index}"),
        set_device=made_current.append,
    )
    group = SimpleNamespace(
        device_types=("cuda",),
        options={} if device_id is None else {"device_id": torch.device("cuda", device_id)},
        local_rank=world.rank,
        ranks=world.ranks,
        share=share,
        get_backend=lambda: "nccl",
    )
    try:
        device = bind_device(group)
    except cb.BackendUnavailableError as error:
        return error.ranks
    assert made_current == [device.index]
    return device.index


def test_the_programs_choice_comes_before_the_local_rank(ranks):
    def rank(world):
        return {
            name: bind(world, current[world.rank], given[world.rank])
            for name, (current, given, _) in CASES.items()
        }

    results = ranks(rank, 2, "shm")
    for name, (_, _, expected) in CASES.items():
        assert [result[name] for result in results] == expected, name
