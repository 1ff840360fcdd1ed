"""`send_weights` and `recv_weights` give the same bits, and send only what changed."""

import itertools
import os
import random
import signal

import pytest
import torch
from torch import nn

import commbackend as cb
from commbackend._api.weights import delta, layout


def bits(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def assert_same_bits(weights, expected):
    assert [name for name in expected if not bits(weights[name]).equal(bits(expected[name]))] == []


def change(tensor, fraction, generator):
    elements = tensor.view(-1)
    chosen = torch.rand(len(elements), generator=generator) < fraction
    elements[chosen] += 1


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
def test_a_delta_restores_any_bits(itemsize):
    dice, generator = random.Random(itemsize), torch.Generator().manual_seed(0)
    for _ in range(30):
        size = 16 * dice.choice([1, 15, 16, 17, 128, 777])
        old, noise = torch.randint(256, (2, size), dtype=torch.uint8, generator=generator)
        chosen = torch.rand(size, generator=generator) < dice.choice([0, 0.001, 0.02, 0.1])
        chosen[: size // 2] |= dice.random() < 0.2  # whole runs too
        new = torch.where(chosen, noise, old)
        changes = delta.update(remembered := old.clone(), new, itemsize)
        assert remembered.equal(new)
        if changes is None:
            assert size <= 16 or chosen.float().mean() > 0.04
            continue
        delta.apply(changes, old, itemsize)
        assert len(changes) < size
        assert old.equal(new)


def test_buckets_are_bounded_and_tile_the_receivers_shards(monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BYTES", 64)
    shape = (7, 3, 40)

    def manifest(sends, dim, start, stop):
        box = tuple((start, stop) if i == dim else (0, n) for i, n in enumerate(shape))
        return layout.Manifest(sends, {"w": layout.Shard(shape, "float32", box, "w")})

    senders = [manifest(True, 0, *rows) for rows in [(0, 4), (4, 7), (0, 4), (7, 7)]]
    manifests = dict(enumerate([*senders, manifest(False, 2, 0, 25), manifest(False, 2, 25, 40)]))
    times_sent = torch.zeros(shape)
    for bucket in layout.plan_buckets(manifests):
        assert 0 < bucket.numel <= 16
        for _, box in bucket.pieces:
            assert bucket.receivers == ((4,) if box[2][1] <= 25 else (5,))
            times_sent[tuple(slice(*span) for span in box)] += 1
    assert times_sent.eq(1).all()
    del manifests[1]
    with pytest.raises(cb.MismatchError, match="every rank that has a shard"):
        layout.plan_buckets(manifests)


def test_only_changes_travel_and_a_receiver_that_differs_is_mended_alone(ranks, backend):
    def rank(world):
        layout.BUCKET_BYTES = 1 << 16
        generator = torch.Generator().manual_seed(0)
        master = {
            "large": torch.randn(300, 501, generator=generator),
            "specials": torch.tensor([0.0, float("nan"), float("inf")]),
            "strided": torch.randn(5, 7, generator=generator).t(),
            "as it is": torch.randn(64, 256, generator=generator).bfloat16(),
            "count": torch.tensor(3),
            "mask": torch.tensor([True, False, True]),
            "empty": torch.empty(0, 4),
        }
        master["tied"] = master["large"]

        def as_served():
            return {k: v.bfloat16() if v.is_floating_point() else v for k, v in master.items()}

        with torch.inference_mode():
            own = {name: torch.zeros_like(tensor) for name, tensor in as_served().items()}
        own["tied"], full = own["large"], own["large"].nbytes + own["as it is"].nbytes

        modes = itertools.cycle([True, False])

        def update():
            with torch.inference_mode(next(modes)):
                if world.rank == 1:
                    return cb.send_weights(master) / full
                received = cb.recv_weights(own)
            assert_same_bits(own, as_served())
            return received / full

        def step(fraction):
            change(master["large"], fraction, generator)
            change(master["as it is"], fraction, generator)

        shares = [update(), update()]
        step(0.02)
        master["specials"][0] = -0.0
        shares.append(update())
        step(0.02)
        with torch.inference_mode():
            own["large"].mul_(world.rank != 2)
            own["as it is"].mul_(world.rank != 2)
        shares.append(update())
        step(1)
        return [*shares, update()]

    whole, few = pytest.approx(1, abs=0.01), pytest.approx(0.035, abs=0.01)
    current, sender, differing = ranks(rank, 3, backend)
    assert current == [whole, 0, few, few, whole]
    assert sender == differing == [whole, 0, few, pytest.approx(1.035, abs=0.02), whole]


def test_mistakes_are_named_and_a_transfer_that_is_cut_short_raises(processes):
    def rank():
        sends = cb.init("shm").rank == 0
        call, weights = (cb.send_weights if sends else cb.recv_weights), {"w": torch.ones(4, 8)}
        for other, message in [
            ({"module.w": torch.ones(4, 8)}, "no sender has 'module.w'; no receiver has 'w'"),
            ({"w": torch.ones(8, 4)}, r"'w' is float32 \[4, 8\] on rank 0, but float32 \[8, 4\]"),
            ({"w": torch.ones(4, 8).long()}, "but int64"),
        ]:
            with pytest.raises(cb.MismatchError, match=message):
                call(weights if sends else other)
        with pytest.raises(cb.MismatchError, match="no rank has called recv_weights"):
            cb.send_weights(weights)
        with pytest.raises(TypeError, match="'step' holds a int"):
            call({"step": 1})
        with pytest.raises(ValueError, match="'weight' is a meta"):
            call(nn.Linear(1, 1, device="meta"))

        class DiesWhenRead(torch.Tensor):
            def __getitem__(self, index):
                os.kill(os.getpid(), signal.SIGKILL)

        layout.BUCKET_BYTES = 32
        weights["last"] = torch.ones(1).as_subclass(DiesWhenRead if sends else torch.Tensor)
        with pytest.raises(cb.PeerError, match=r"cut short.*rank 0"):
            call(weights)

    outcome = processes(rank, 2, wait_for=[1])[1]
    assert outcome.returned, outcome.traceback


@pytest.mark.programs
def test_fsdp2s_shards_go_over_a_link_into_plain_and_sharded_tensors(processes, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(40, 301), nn.LayerNorm(301), nn.Linear(301, 1))

    def rank():
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor

        number = int(os.environ["RANK"])
        trains = number < 2
        cb.init("shm", rank=number % 2, world_size=2, init_method=tmp_path / f"job{trains}")
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        link = cb.open_link("weights", tmp_path / "link", rank=number, size=4)
        model, expected = build(), build().state_dict()
        weights = {name: torch.zeros_like(each).bfloat16() for name, each in expected.items()}
        if trains:
            weights = fully_shard(model, mesh=mesh).state_dict()
        else:
            weights["0.weight"] = distribute_tensor(weights["0.weight"], mesh, [Shard(1)])
        sizes = []
        for _ in range(2):
            sizes.append((cb.send_weights if trains else cb.recv_weights)(weights, link))
            if trains:
                weights["0.weight"].to_local()[0] += 1
            else:
                gathered = weights | {"0.weight": weights["0.weight"].full_tensor()}
                assert_same_bits(gathered, {k: v.bfloat16() for k, v in expected.items()})
                expected["0.weight"][[0, 151]] += 1
        return sizes

    for outcome in processes(rank, 4, timeout=120):
        assert outcome.returned, outcome.traceback
        assert 0 < outcome.value[1] < outcome.value[0] / 20
