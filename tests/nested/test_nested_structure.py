"""The tools for nested data that do not communicate, and the collectives in a lone process."""

import collections
import dataclasses
import inspect
import types

import numpy as np
import pytest
import torch
from torch import tensor

import commbackend as cb
from commbackend import nested

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
    label: str = "kept"


class Attributes(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class Keywords(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Settings(dict):
    """It would take a dict of items for its name, and be left empty."""

    __getattr__ = dict.__getitem__

    def __init__(self, name=None, **items):
        super().__init__(items)


class Mirrored(collections.OrderedDict):
    def __init__(self, name, a):
        super().__init__(a=a)
        self.name, self.a = name, a


class Spread(tuple):
    def __new__(cls, *entries):
        return super().__new__(cls, entries)


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class NamedWrapper(Wrapper):
    def __init__(self, name, items=()):
        super().__init__(items)
        self.name = name


CONTAINERS = {
    "keywords": lambda x: Keywords(a=x, b=2),
    "settings": lambda x: Settings(a=x),
    "mirrored": lambda x: Mirrored("name", x),
    "spread": lambda x: Spread(x, 2),
    "named wrapper": lambda x: NamedWrapper("name", {"a": x}),
    "ChainMap": lambda x: collections.ChainMap({"a": x}, {"b": x}),
    "list": lambda x: [x, "other"],
    "tuple": lambda x: (x, None),
    "namedtuple": lambda x: Point(x, 3),
    "structseq": lambda x: torch.return_types.max((x, x)),
    "dataclass": Frozen,
    "dict": lambda x: {"a": x, 1: {}},
    "OrderedDict": lambda x: collections.OrderedDict(b=x, a=x),
    "defaultdict": lambda x: collections.defaultdict(list, a=x),
    "Counter": lambda x: collections.Counter({"a": x}),
    "UserDict": lambda x: collections.UserDict(a=x),
    "mappingproxy": lambda x: types.MappingProxyType({"a": x}),
    "immutable": lambda x: torch.fx.immutable_collections.immutable_dict(a=x),
    "own __dict__": lambda x: Attributes({"a": x}),
    "wrapper": lambda x: Wrapper({"a": x}),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_keep_their_type_and_the_input_stays(make):
    data = make(tensor(1))
    result = nested.recursively_apply(torch.add, data, 1, alpha=2)
    assert type(result) is type(data)
    assert result == make(tensor(3))
    assert data == make(tensor(1))


def test_containers_keep_their_other_state():
    assert nested.listify(collections.defaultdict(list, a=tensor(1))).default_factory is list
    assert nested.listify(Attributes({"a": tensor([1])})).a == [1]
    moved = nested.send_to_device(Keywords(a=tensor(1), b=2), "meta")
    assert (type(moved), moved.a is moved["a"], moved.a.is_meta, moved.b) == (Keywords, 1, 1, 2)
    mirrored = nested.listify(Mirrored("name", tensor([1])))
    assert (mirrored.name, mirrored.a) == ("name", [1])
    state = torch.nn.Linear(1, 1).state_dict()
    assert nested.copy_structure(state)._metadata == state._metadata


def test_transformers_containers():
    transformers = pytest.importorskip("transformers")
    batch = transformers.BatchEncoding({"ids": tensor([1]), "mask": tensor([1])})
    moved = nested.send_to_device(batch, "meta", skip_keys="mask")
    assert type(moved) is transformers.BatchEncoding
    assert (moved.ids.is_meta, moved.mask.is_meta, batch.ids.is_meta) == (True, False, False)

    @dataclasses.dataclass
    class Output(transformers.utils.ModelOutput):
        loss: object = None
        logits: object = None

    for field in ("loss", "logits"):
        result = nested.convert_to_fp32(Output(**{field: torch.ones(2).half()}))
        assert type(result) is Output
        assert list(result) == [field]
        assert getattr(result, field).dtype == result[field].dtype == torch.float32

    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), 0)
    output = transformers.modeling_outputs.CausalLMOutputWithPast(
        loss=tensor(1.0), logits=torch.ones(1, 2), past_key_values=cache
    )
    gathered = nested.gather(output)
    assert (type(gathered), gathered.loss.shape) == (type(output), (1,))
    assert gathered.past_key_values is cache


def test_arguments_and_results_are_accelerates():
    theirs = pytest.importorskip("accelerate.utils.operations")
    shared = [name for name in nested.__all__ if inspect.isfunction(getattr(theirs, name, None))]
    assert len(shared) == 21
    for name in shared:
        signatures = [
            [
                (p.name, p.kind, None if callable(p.default) else p.default)
                for p in inspect.signature(getattr(module, name)).parameters.values()
                if p.name not in ("group", "weights_only")
            ]
            for module in (nested, theirs)
        ]
        assert signatures[0] == signatures[1], name
    data = {"a": torch.arange(6).view(3, 2), "p": Point(torch.ones(3).bfloat16(), "text")}
    for name in ("get_shape", "listify", "find_batch_size", "find_device"):
        assert getattr(nested, name)(data) == getattr(theirs, name)(data)
    assert repr(nested.get_data_structure(data)) == repr(theirs.get_data_structure(data))


def test_other_leaves_can_be_refused_by_path():
    with pytest.raises(TypeError, match=r"data\['a'\]\[1\] is of type str"):
        nested.recursively_apply(abs, {"a": [tensor(1), "x"]}, error_on_other_type=True)


def test_send_to_device():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    kept = [tensor(1)]
    data = {"x": [{"keep": kept, "k": tensor(1)}], "packed": packed, "n": 1}
    moved = nested.send_to_device(data, "meta", non_blocking=True, skip_keys="keep")
    assert moved["x"][0]["keep"] is kept
    assert moved["x"][0]["k"].is_meta
    assert moved["packed"].data.is_meta
    assert moved["packed"].batch_sizes.is_cpu
    assert nested.find_device([1, moved["packed"]]).type == "meta"
    assert nested.find_device([1, {}]) is None


def test_descriptions_give_tensors_again():
    data = Frozen([torch.ones((), dtype=torch.int8), torch.ones(2, 0)])
    description = nested.get_data_structure(data)
    assert nested.get_data_structure(nested.initialize_tensors(description)) == description
    assert nested.get_shape(data) == Frozen([[], [2, 0]])


@pytest.mark.parametrize(
    ("data", "error"), [({}, ValueError), ([tensor(1)], ValueError), (["text"], TypeError)]
)
def test_no_batch_size(data, error):
    with pytest.raises(error, match="batch size"):
        nested.find_batch_size(data)
    assert nested.ignorant_find_batch_size(data) is None


def test_concatenate_pairs_by_key():
    parts = [{"a": tensor([1]), "b": tensor([2])}, {"b": tensor([4]), "a": tensor([3])}]
    joined = nested.concatenate(parts)
    assert nested.listify(joined) == {"a": [1, 3], "b": [2, 4]}
    assert nested.listify(nested.slice_tensors(joined, slice(1, 2))) == {"a": [3], "b": [4]}
    with pytest.raises(ValueError, match=r"data\['b'\]"):
        nested.concatenate([{"a": tensor([1])}, parts[0]])
    with pytest.raises(TypeError, match=r"data\[0\] of entry 1 is str"):
        nested.concatenate([{0: tensor([1])}, {0: "x"}])


def test_batches_with_arrays_and_text():
    batch = {"ids": np.arange(3), "text": [*"abc"], "mask": None, "epoch": 1}
    assert nested.find_batch_size(batch) == 3
    padded, twice = nested.pad_input_tensors(batch, 3, 2), nested.concatenate([batch, batch])
    assert (type(padded["ids"]), padded.pop("ids").tolist()) == (np.ndarray, [0, 1, 2, 2])
    assert padded == {"text": [*"abcc"], "mask": None, "epoch": 1}
    assert (type(twice["ids"]), twice.pop("ids").tolist()) == (np.ndarray, [0, 1, 2] * 2)
    assert twice == {"text": [*"abcabc"], "mask": None, "epoch": [1, 1]}


@pytest.mark.parametrize(("batch", "processes", "rows"), [(8, 4, 8), (6, 4, 8), (100, 4, 100)])
def test_pad_input_tensors(batch, processes, rows):
    padded = nested.pad_input_tensors([torch.arange(batch)], batch, processes)
    assert nested.listify(padded) == [[min(row, batch - 1) for row in range(rows)]]


def test_pad_input_tensors_on_another_dim():
    data = torch.arange(6).view(2, 3)
    assert nested.pad_input_tensors(data, 3, 4, dim=1).tolist() == [[0, 1, 2, 2], [3, 4, 5, 5]]
    with pytest.raises(ValueError, match="no batch of 3 on dim 0"):
        nested.pad_input_tensors(data, 3, 4)


def test_outputs_become_fp32_and_keep_their_graph():
    x = torch.ones(1, requires_grad=True)
    half, whole = nested.convert_outputs_to_fp32(lambda x: (x.bfloat16(), x.double()))(x)
    assert (half.dtype, whole.dtype, half.requires_grad) == (torch.float32, torch.float64, True)


def test_copy_structure_and_flatten_list():
    data = {"a": [tensor(1)]}
    copied = nested.copy_structure(data)
    assert copied["a"] is not data["a"]
    assert copied["a"][0] is data["a"][0]
    assert nested.flatten_list([1, [[2], [], (3, 4)], {"k": [5]}]) == [1, 2, (3, 4), {"k": [5]}]


def test_cycles_and_depth_are_refused():
    cycle = {"a": []}
    cycle["a"].append(cycle)
    with pytest.raises(ValueError, match=r"cyclic: data\['a'\]\[0\]"):
        nested.listify(cycle)
    deep = twice = [1]
    for _ in range(99):
        deep = [deep]
    assert nested.copy_structure(deep) == deep
    assert nested.copy_structure([twice, twice]) == [[1], [1]]
    with pytest.raises(ValueError, match="more than 100 levels"):
        nested.copy_structure([deep])


def test_a_lone_process_needs_no_init():
    x = tensor(2.0)
    gathered = nested.gather(x)
    assert gathered.tolist() == [2.0]
    assert gathered.data_ptr() != x.data_ptr()
    assert nested.reduce(x, "sum", 0.5) == 1
    assert nested.broadcast(x) is nested.broadcast_from(x) is nested.copy_tensor_to_devices(x) is x
    assert nested.all_gather({"x": x}) == nested.gather_to({"x": x}, 0) == {"x": [2]}
    assert nested.gather_object("ab") == ["ab"]
    assert nested.gather_scalar(x) == [2.0]
    assert (cb.is_distributed(), cb.is_main_process(), cb.is_local_main_process()) == (0, 1, 1)
    with cb.zero_first():
        assert not cb.is_initialized()
    assert nested.gather({"text": ["a"], "n": 1, "no": None}) == {
        "text": ["a"],
        "n": [1],
        "no": None,
    }
    with pytest.raises(ValueError, match="from_process is rank 1"):
        nested.broadcast(x, 1)


def test_a_launched_process_without_init_is_warned(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="WORLD_SIZE is 2"):
        nested.gather(tensor(1))
