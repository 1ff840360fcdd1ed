"""A subclass of a backend gets the calls that it overrides, and `auto` leaves it alone."""

import pytest
import torch
import torch.distributed as dist
from store_backend import Minimal

import commbackend as cb
from commbackend._setup.registry import backend_class, own_priority
from commbackend.plugin import Shortcuts, Wrapper


def scaling(base):
    class Scaling(base):
        def do_all_reduce(self, tensor, op):
            super().do_all_reduce(tensor, op)
            tensor *= 10

        def do_isend(self, tensor, dst, tag):
            return super().do_isend(tensor * 10 if tag == 7 else tensor, dst, tag)

    return Scaling


class WithShortcut(Minimal):
    def shortcuts(self):
        return Shortcuts(
            all_reduce=lambda tensor, op: Minimal.do_all_reduce(self, tensor, op) or True
        )


def every_way(group):
    tensors = [torch.ones(2) for _ in range(8)]
    tensors[2] = torch.ones(4)[::2]
    for _ in range(3):  # a repeated call must take no other way
        group.all_reduce(tensors[0].fill_(1))
    group.all_reduce(tensors[1], async_op=True).wait()
    group.all_reduce(tensors[2])
    group.all_reduce_coalesced(tensors[3:5])
    with group.coalescing_manager():
        group.all_reduce(tensors[5])
        group.all_reduce(tensors[6])
    sent = group.isend(torch.full([2], 2.0), 1 - group.rank, tag=7)
    group.recv(tensors[7], 1 - group.rank, tag=7)
    sent.wait()
    return torch.cat(tensors).unique().tolist()


def test_every_call_reaches_an_override(ranks):
    def rank(world):
        bases = {name: backend_class(name) for name in ("shm", "ucx", "gloo", "hybrid")}
        results = {}
        for name, base in (bases | {"shortcut": WithShortcut, "wrapper": Wrapper}).items():
            cb.register_backend(f"my_{name}", scaling(base))
            for spec in (f"my_{name}", f"my_{name}(debug=true)"):
                results[spec] = every_way(world.new_group(backend=spec))
        return results, world.new_group(backend="auto").get_backend()

    for results, chosen in ranks(rank, 2, "shm"):
        assert results == {spec: [20] for spec in results}
        assert chosen == "shm"


@pytest.mark.parametrize("name", ["shm", "ucx", "gloo", "hybrid", "nccl"])
def test_a_priority_is_not_inherited_from_a_backend(name):
    base = backend_class(name)
    assert own_priority(base) == base.priority > 0
    assert own_priority(scaling(base)) is None
    assert own_priority(type("Eager", (base,), {"priority": 200})) == 200


def test_three_methods_are_enough_to_receive_into_a_longer_buffer(processes):
    def rank():
        cb.register_backend("minimal", Minimal)
        cb.init("minimal")
        buffer = torch.zeros(4)
        dist.send(torch.ones(2), 1) if dist.get_rank() == 0 else dist.recv(buffer, 0)
        cb.barrier()
        return buffer.tolist()

    assert processes(rank, 2)[1].value == [1, 1, 0, 0]
