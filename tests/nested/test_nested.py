"""The nested collectives. A backend's cases share one set of ranks, so each error among them also
shows that the group stays usable."""

import collections
import copy
import dataclasses
import functools
import operator
import pickle
import random
import traceback
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from foreign_buffer import Foreign
from torch import tensor

import commbackend as cb
from commbackend import nested
from commbackend._base.tree import Tree
from commbackend.nested import _broadcasting, _gathering, _reducing

SIZE = 3
CASES = {}
Point = collections.namedtuple("Point", "x y")
raises = pytest.raises


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def case(function):
    CASES[function.__name__] = function


def run_cases(world):
    warnings.filterwarnings("ignore", "communication is off")
    outcomes = {}
    for name, function in CASES.items():
        try:
            outcomes[name] = function(world.rank)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
            world.abort()
    return outcomes


@pytest.fixture(scope="module")
def outcomes(ranks):
    return functools.cache(lambda backend: ranks(run_cases, SIZE, backend))


def same(actual, expected):
    """Equal in types, paths, dtypes, shapes and values."""
    assert type(actual) is type(expected), (actual, expected)
    got, wanted = Tree(actual), Tree(expected)
    assert list(got.walk()) == list(wanted.walk()), (actual, expected)
    for one, other in zip(got.leaves, wanted.leaves, strict=True):
        assert type(one) is type(other), (one, other)
        if isinstance(one, torch.Tensor):
            assert one.dtype == other.dtype, (one, other)
            assert torch.equal(one, other), (one, other)
        else:
            assert getattr(one, "dtype", None) == getattr(other, "dtype", None), (one, other)
            assert np.array_equal(one, other), (one, other)


@case
def uneven_gather(rank):
    same(nested.gather(tensor([[1], [2, 3, 4], [5, 6]][rank])), tensor([1, 2, 3, 4, 5, 6]))
    same(nested.gather(tensor([[], [7, 8], []][rank])), tensor([7, 8]))
    same(nested.gather(tensor([[], [[7, 8]], [[9, 0]]][rank])), tensor([[7, 8], [9, 0]]))
    same(nested.gather(tensor([0, [1, 2], []][rank])), tensor([0, 1, 2]))
    same(nested.gather(torch.ones(2, 0)), torch.ones(6, 0))
    same(nested.gather({"x": tensor(rank), "e": []}), {"x": tensor([0, 1, 2]), "e": []})


@case
def a_batch_with_text(rank):
    cache = types.SimpleNamespace(keys=torch.ones(rank), unpicklable=lambda: 0)
    rows = {"ids": torch.arange(rank), "text": ["a"] * rank, "words": [["b"] * rank] * rank}
    rows |= {"names": ("c",) * rank, "labels": np.array(["d"] * rank, str)}
    batch = {
        **rows,
        "loss": rank + 0.5,
        "mask": None,
        "note": ["x", None, "z"][rank],
        "cache": cache,
    }
    joined = {
        "ids": tensor([0, 0, 1]),
        "text": ["a"] * 3,
        "words": [["b"], ["b", "b"], ["b", "b"]],
        "names": ("c",) * 3,
        "labels": np.array(["d"] * 3),
    }
    others = {"loss": [0.5, 1.5, 2.5], "mask": None, "note": ["x", None, "z"], "cache": cache}
    same(nested.gather(batch), joined | others)
    lists = nested.all_gather(batch)
    same(lists["text"], [[], ["a"], ["a", "a"]])
    same({key: lists[key] for key in others}, others)
    assert (nested.gather_to(batch, 1) is None) == (rank != 1)
    same(nested.pad_across_processes(batch), batch | {"ids": tensor([0, rank // 2])})
    del batch["ids"]
    same(nested.reduce(batch), batch | {"loss": 1.5})
    result = nested.broadcast({"text": ["a"] * rank, "n": rank, "o": {rank}, "t": tensor(rank)}, 2)
    same(result, {"text": ["a", "a"], "n": 2, "o": {2}, "t": tensor(2)})


@case
def numbers_keep_their_type(rank):
    same(nested.reduce({"loss": rank + 0.5}, "mean"), {"loss": 1.5})
    same(nested.reduce([2**70 + rank, rank and 0.25, rank > 0], "sum"), [3 * 2**70 + 3, 0.5, 2])
    same(nested.reduce([rank, np.float32(rank)], "mean", 2), [2.0, np.float32(2)])
    same(nested.reduce([rank, -rank], "max"), [2, 0])
    same(nested.reduce(rank, "none"), rank)
    assert np.isnan(nested.reduce(float("nan") if rank == 1 else 0.0, "min"))
    with raises(cb.MismatchError, match="rank 1: no number"):
        nested.reduce({"loss": None if rank == 1 else 1.0})


@case
def arrays_come_back_as_arrays(rank):
    same(nested.reduce({"loss": np.array([rank + 0.5])}, "mean"), {"loss": np.array([1.5])})
    same(nested.gather([np.arange(rank), tensor(rank)]), [np.array([0, 0, 1]), tensor([0, 1, 2])])
    same(nested.all_gather(np.arange(rank)[::-1]), [np.arange(r)[::-1] for r in range(3)])
    same(nested.pad_across_processes(np.ones(rank, bool)), np.arange(2) < rank)
    same(nested.reduce(Foreign(np.ones(1, np.int8)), "sum"), tensor([3], dtype=torch.int8))
    grid = np.full((2, 2), rank)
    data = [grid[:, 0], Foreign(grid[:1, 1])]
    assert all(map(operator.is_, nested.broadcast(data, 1), data))
    assert grid.tolist() == [[1, 1], [1, rank]]
    grid.flags.writeable = rank != 2
    with raises(cb.MismatchError, match="rank 2: a read-only array"):
        nested.broadcast(grid)


@case
def small_groups(rank):
    alone, x = cb.new_group([rank]), tensor(5)
    same(nested.gather(x, group=alone).add_(1), tensor([6]))
    assert x == 5
    pair = cb.new_group([1, 2])
    if rank == 0:
        with pytest.warns(UserWarning, match="not in the group"):
            assert nested.gather(x, group=pair) is None
        return
    same(nested.gather(torch.ones(2, 0), group=pair), torch.ones(4, 0))
    same(nested.reduce(tensor([rank]), "sum", 0.5, group=pair), tensor([1.5]))
    same(nested.reduce(tensor([rank]), "mean", group=pair), tensor([1.5]))
    same(nested.broadcast_from([tensor(rank)], 2, group=pair), [tensor(2)])
    same(nested.gather_to(tensor(rank), 2, group=pair), [None, [tensor(1), tensor(2)]][rank - 1])
    same(nested.gather_object([rank - 1] * 2, group=pair), [0, 0, 1, 1])
    with raises(cb.MismatchError, match=r"rank 1: .*\(1,\)\n  rank 2: .*\(2,\)"):
        nested.reduce(torch.ones(rank), group=pair)


@case
def differences_name_the_path_and_each_value(rank):
    t, freed = torch.ones(2, 2), torch.ones(4, 2)[2:]
    freed.untyped_storage().resize_(0)
    for odd, text in [
        ({"a": t, "b": None}, "None"),
        ({"a": t}, "nothing"),
        ({"a": t, "c": t}, "nothing"),
        ({"a": t, "b": [t]}, "a list"),
        ({"a": t, "b": t.int()}, r"int32 of shape \(2, 2\)"),
        ({"a": t, "b": t.view(1, 4)}, r"float32 of shape \(1, 4\)"),
        ({"a": t, "b": t.to_sparse()}, "a sparse"),
        ({"a": t, "b": t.to("meta")}, "a tensor without memory"),
        ({"a": t, "b": freed}, "a tensor without memory"),
    ]:
        message = rf"data\['b'\]\n  rank 0, rank 2: float32 of shape \(2, 2\)\n  rank 1: {text}"
        for function in (nested.gather, nested.reduce, nested.broadcast, nested.all_gather):
            with raises(cb.MismatchError, match=message) as caught:
                function(odd if rank == 1 else {"a": t, "b": t})
            assert caught.value.ranks == (1,)
    with raises(cb.MismatchError, match=r"data\[0\]"):
        nested.gather([[], t] if rank else [t, []])
    with raises(TypeError, match=r"on every rank data\[1\] is a sparse"):
        nested.gather([t, t.to_sparse()])
    with raises(cb.MismatchError, match="rank 0: an expanded tensor"):
        nested.broadcast([t, t.clone() if rank else tensor(1.0).expand(2, 2)])


@case
def different_calls(rank):
    with raises(cb.MismatchError, match=r"rank 0: gather\(\)\n.*reduce\(mean"):
        (nested.reduce if rank else nested.gather)(torch.ones(1))
    with raises(cb.MismatchError, match=r"rank 2: reduce\(max"):
        nested.reduce(torch.ones(1), "max" if rank == 2 else "sum")
    with raises(cb.MismatchError, match=r"rank 2: broadcast_from\(src=2\)"):
        nested.broadcast_from({}, rank)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@case
def one_ranks_failure_reaches_all(rank):
    cycle = []
    cycle.append(cycle)
    with raises(cb.PeerError if rank != 1 else ValueError, match="cyclic"):
        nested.gather(cycle if rank == 1 else [])
    with raises(cb.PeerError if rank else ValueError, match="cyclic"):
        nested.broadcast_from(cycle, 0)
    with raises(cb.PeerError if rank else TypeError, match=r"data\[.*f.*\] cannot be sent"):
        nested.broadcast_from({"t": torch.ones(1), "f": lambda: 0}, 0)
    with raises(ValueError if rank else cb.PeerError, match="no number"):
        nested.broadcast_from([Unloadable()], 0)
    with raises(cb.PeerError, match="rank 2"):
        nested.gather_object((lambda: 0) if rank == 2 else 1)
    with raises(cb.PeerError, match="rank 2"):
        nested.gather({(lambda: 0) if rank == 2 else 1: torch.ones(1)})


@case
def reductions(rank):
    x = tensor([rank + 1])
    same(nested.reduce(x, "none").neg_(), -x)
    same(nested.reduce(x, " SUM "), tensor([6]))
    same(nested.reduce(x, "sum", 0.25), tensor([1.5]))
    same(nested.reduce([x, x.float()], "min"), [tensor([1]), tensor([1.0])])
    same(nested.reduce(x.half(), "max", 2), tensor([6.0]).half())
    same(nested.reduce(tensor(100 + rank, dtype=torch.int8)), tensor(101.0))
    same(nested.reduce(tensor(rank == 0)), tensor(1 / 3))
    same(nested.reduce(tensor(2**60 + 1), "sum"), tensor(3 * 2**60 + 3))
    assert x == rank + 1
    for dtype in (torch.float16, torch.bfloat16):
        extremes = tensor([torch.finfo(dtype).max, torch.finfo(dtype).tiny], dtype=dtype)
        same(nested.reduce(extremes, "mean"), extremes)
    with raises(ValueError, match="Did you mean 'mean'"):
        nested.reduce(x, "maen")


@case
def padding(rank):
    x = torch.ones(rank + 1, rank, dtype=torch.bool)
    padded = nested.pad_across_processes([x, tensor(1)], dim=1, pad_first=True)
    same(padded, [(torch.arange(2) >= 2 - rank).expand(rank + 1, 2), tensor(1)])
    padded = nested.pad_across_processes(torch.arange(rank), -1, pad_index=-100)
    same(padded, tensor([[-100, -100], [0, -100], [0, 1]][rank]))
    with raises(cb.MismatchError, match=r"rank 0: float32 of shape \(3,\)"):
        nested.pad_across_processes(torch.ones((3, 2) if rank else (3,)), dim=1)


@case
def copy_to_devices(rank):
    result = nested.copy_tensor_to_devices(tensor([-0.0]) if rank == 1 else None)
    same(result.view(torch.int32), tensor([-(2**31)], dtype=torch.int32))
    for given in (torch.ones(1) if rank else None, None):
        with raises(cb.MismatchError, match="exactly one rank"):
            nested.copy_tensor_to_devices(given)


@case
def broadcast_writes_in_place(rank):
    with torch.inference_mode():
        frozen = torch.full((2,), float(rank))
    weight = torch.nn.Parameter(torch.full((2,), float(rank)))
    loss, matrix = (weight * weight).sum(), torch.full((2, 2), float(rank))
    data = {"x": tensor([rank]), "deep": [[(frozen, weight, matrix[:, 0])]]}
    result = nested.broadcast(data, from_process=1)
    assert result["x"] is data["x"]
    assert nested.listify(data) == {"x": [1], "deep": [[([1, 1], [1, 1], [1, 1])]]}
    assert matrix[:, 1].tolist() == [rank, rank]
    loss.backward()  # it raises if the version was bumped
    assert not nested.gather(weight).requires_grad
    assert not nested.reduce([weight, frozen])[0].requires_grad


@case
def broadcast_from_needs_no_structure(rank):
    data = {
        "p": (torch.arange(6).view(2, 3).t(), torch.nn.Parameter(torch.ones(1))),
        "n": Point(Pair(torch.ones(0, 2), None), tensor(1 + 2j).conj()),
        "d": collections.defaultdict(list, a={1, 2}),
        "step": 3,
    }
    result = nested.broadcast_from(data if rank == 1 else None, 1)
    same(result, data)
    assert result["p"][1].requires_grad
    assert result["d"].default_factory is list
    same(nested.broadcast_from(tensor(rank).expand(2, 2)), torch.zeros(2, 2, dtype=torch.int64))
    assert nested.broadcast_from(None if rank == 0 else "ignored") is None
    with mock.patch.object(torch.Tensor, "__reduce_ex__", side_effect=pickle.PicklingError):
        inside = nested.broadcast_from(types.SimpleNamespace(t=tensor([rank])), 2)
    same(inside.t, tensor([2]))


@case
def tied_tensors_stay_tied(rank):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    state, other = model.state_dict(), torch.rand(50, 50)
    weight = state["0.weight"]
    state.update(same=weight, t=weight.t(), row=weight[1], a=other[:, 1], b=other[:, 2])
    result = nested.broadcast_from(None if rank else state)
    same(result, state)
    assert result._metadata == state._metadata
    assert result["same"] is result["0.weight"]
    result["0.weight"].fill_(7)
    assert all((result[key] == 7).all() for key in ("1.weight", "t", "row"))
    assert rank == 0 or result["a"].untyped_storage().nbytes() == 200


@case
def every_dtype_moves(rank):
    dtypes = (torch.float8_e4m3fn, torch.uint16, torch.uint64, torch.complex128, torch.int8)

    def make(rank, rows=2):
        return [torch.full((rows,), rank).to(dtype) for dtype in dtypes * 2]

    def bits(tensors):
        return [leaf.view(torch.uint8) for leaf in tensors]

    for rows in ([2, 2, 2], [1, 0, 3]):
        joined = [torch.cat(leaves) for leaves in zip(*map(make, range(3), rows), strict=True)]
        same(bits(nested.gather(make(rank, rows[rank]))), bits(joined))
    same(bits(nested.broadcast(make(rank), 1)), bits(make(1)))
    same(bits(nested.broadcast_from(make(rank), 2)), bits(make(2)))
    same(bits(nested.reduce(make(rank), "sum")), bits(make(3)))


@case
def objects_and_scalars(rank):
    same(nested.gather_object({"k": rank}), [{"k": 0}, {"k": 1}, {"k": 2}])
    same(nested.gather_object("ab"), ["ab"] * 3)
    same(nested.gather_object([rank] * rank), [1, 2, 2])
    with raises(cb.MismatchError, match="rank 0: NoneType"):
        nested.gather_object([1] if rank else None)
    same(nested.broadcast_object_list([rank, {"r": rank}], 2), [2, {"r": 2}])
    for value in (16777217, 0.1, True, 2.0, 2**70):
        same(nested.gather_scalar(value), None if rank else [value] * 3)
    same(nested.gather_scalar(tensor([rank]), dst=2), [0, 1, 2] if rank == 2 else None)
    with raises(cb.PeerError if rank else TypeError, match=r"one number.*\(2,\)"):
        nested.gather_scalar(1 if rank else torch.ones(2))


@case
def offload_with_a_tiny_buffer(rank):
    def make(rank):
        values = torch.arange(6).view(2, 3).t() + rank
        return [values > 2, values.bfloat16(), torch.ones(0, 3), tensor(rank)]

    data, expected = make(rank), [list(row) for row in zip(*map(make, range(3)), strict=True)]
    same(nested.all_gather(data, offload=True, buffer_size=2), expected)
    same(nested.gather_to(data, 1, True, "2 B"), expected if rank == 1 else None)
    same(data, make(rank))
    for size in (0, "much"):
        with raises(ValueError, match="size"):
            nested.all_gather(data, buffer_size=size)


def exchanges(function, data, **options):
    """The tensor arguments of each collective that a call makes."""
    names = ("all_gather_single", "all_reduce", "broadcast", "gather", "all_gather_object")
    spies = {name: mock.Mock(wraps=getattr(cb, name)) for name in names}
    with mock.patch.multiple(cb, **spies):
        function(data, **options)
    return [call.args for spy in spies.values() for call in spy.call_args_list]


@case
def exchanges_grow_with_bytes_and_dtypes(rank):
    for function in (nested.gather, nested.reduce, nested.broadcast, nested.all_gather):
        for leaves in (4, 400):
            data = [torch.ones(3, dtype=(torch.float32, torch.int64)[i % 2]) for i in range(leaves)]
            assert len(exchanges(function, data)) == 3
    calls = exchanges(nested.all_gather, torch.ones(10, 300), offload=True, buffer_size="1KiB")
    assert max(output.nbytes + mine.nbytes for output, mine, _ in calls) <= 1024 * SIZE


@case
def blocks_and_switches(rank):
    def data():
        return [tensor([rank + 1.0]), tensor([rank + 1.0] * 2)]

    for function in (nested.gather, nested.reduce, nested.broadcast, nested.broadcast_from):
        with raises(cb.CommError, match="coalescing block"), cb.coalescing_manager():
            function(data())
    with cb.comm_off():
        same(nested.gather(data()), [leaf.repeat(3) for leaf in data()])
        same(nested.reduce(data(), "sum"), data())
        same(nested.broadcast(data()), data())
        same(nested.broadcast_from(data()), [leaf * (rank == 0) for leaf in data()])
        assert set(nested.gather(torch.full((rank + 1,), 5)).tolist()) <= {0, 5}
        with raises(cb.MismatchError):
            nested.reduce(torch.ones(rank))


def random_tree(seed, rank, leaf, depth=3):
    """One structure on every rank, with its keys in an order of the rank's own."""
    shared = random.Random(seed)
    if depth == 0 or (depth < 3 and shared.random() < 0.3):
        return leaf(seed)
    kind = shared.choice([list, tuple, dict, dict, collections.OrderedDict, Point, Pair])
    count = 2 if kind in (Point, Pair) else shared.randrange(5)
    children = [random_tree(shared.random(), rank, leaf, depth - 1) for _ in range(count)]
    if kind in (list, tuple):
        return kind(children)
    if kind in (Point, Pair):
        return kind(*children)
    items = list(zip(["a", 1, "1", (2, None)], children, strict=False))
    random.Random(f"{seed} {rank * (shared.random() < 0.3)}").shuffle(items)
    return kind(items)


def random_leaf(seed, rank, uneven=False):
    shared, own = random.Random(f"leaf {seed}"), random.Random(f"{seed} {rank}")
    dtype = shared.choice([torch.float32, torch.float32, torch.bfloat16, torch.int64, torch.bool])
    shape = [shared.choice([0, 1, 2, 3, 3, 4]) for _ in range(shared.randrange(4))]
    if uneven and shape:
        shape[0] = own.randrange(5)
    generator = torch.Generator().manual_seed(own.randrange(2**30))
    if own.random() < 0.5:
        return torch.randint(8, shape, generator=generator).to(dtype)
    strided = torch.randint(8, (*shape[::-1], 2), generator=generator).to(dtype)[..., 0]
    return strided.permute(tuple(reversed(range(len(shape)))))


def check_random_tree(seed, rank, bucket_bytes):
    def tree(combine, uneven=False):
        return random_tree(
            seed, rank, lambda s: combine([random_leaf(s, r, uneven) for r in range(SIZE)])
        )

    root, uneven = seed % SIZE, seed % 2
    mine, ragged = tree(lambda each: each[rank]), tree(lambda each: each[rank], uneven)
    before = copy.deepcopy([mine, ragged])
    same(nested.gather(ragged), tree(lambda each: torch.cat(torch.atleast_1d(each)), uneven))
    lists = tree(list, uneven)
    same(nested.all_gather(ragged, buffer_size=bucket_bytes), lists)
    same(nested.gather_to(ragged, root, True, bucket_bytes), lists if rank == root else None)
    same(nested.reduce(mine, "sum"), tree(lambda each: functools.reduce(torch.add, each)))
    same(nested.reduce(mine, "max"), tree(lambda each: torch.stack(each).amax(0)))
    same([mine, ragged], before)
    roots = random_tree(seed, root, lambda s: random_leaf(s, root))
    same(nested.broadcast_from(mine, root), roots)
    nested.broadcast(mine, root)
    same(mine, tree(lambda each: each[root]))


@case
def random_trees(rank):
    for seed in range(16):
        bucket_bytes = 1 << 20 if seed % 4 < 2 else 160
        small = [
            mock.patch.object(module, "BUCKET_BYTES", bucket_bytes)
            for module in (_broadcasting, _gathering, _reducing)
        ]
        with small[0], small[1], small[2]:
            check_random_tree(seed, rank, bucket_bytes)


@pytest.mark.parametrize("name", CASES)
def test_case(outcomes, backend, name):
    failures = [of_rank[name] for of_rank in outcomes(backend) if of_rank[name]]
    assert not failures, "\n".join(failures)


def memory(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


@pytest.mark.slow
def test_broadcast_from_stages_little(ranks, backend):
    def receive(world):
        state = None
        if world.rank == 0:
            state = {"big": torch.ones(8192, 8192), "transposed": torch.ones(8192, 8192).t()}
            state |= {f"small{i}": torch.ones(1 << 16) for i in range(2048)}
        before = memory("VmRSS")
        state = nested.broadcast_from(state, 0)
        growth = memory("VmHWM") - before
        assert all(leaf.min() == 1 for leaf in state.values())
        return growth - (1 << 30) * world.rank

    beyond_the_result = ranks(receive, 2, backend)
    print(backend, [f"{size / 2**20:.0f} MiB" for size in beyond_the_result])
    assert max(beyond_the_result) <= 128 << 20
