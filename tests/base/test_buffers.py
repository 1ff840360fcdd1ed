"""`as_tensor` shares a buffer's memory where it can, and else copies it or says why not."""

import gc

import pytest
import torch
from foreign_buffer import Foreign

from commbackend._base.buffers import as_tensor, is_buffer

np = pytest.importorskip("numpy")
pytestmark = pytest.mark.filterwarnings("error")


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
@pytest.mark.parametrize("dtype", ["float16", "float64", "uint16", "int64", "bool", "complex64"])
def test_writes_reach_the_buffer(wrap, dtype):
    whole = np.zeros((2, 3), dtype)
    for view in (whole, whole.T, whole[:, ::2], whole[:0], whole[0, 0, ...], whole[:1][::-1]):
        whole[...] = 0
        tensor = as_tensor(wrap(view), writable=True).fill_(1)
        assert (tensor.dtype, tensor.shape) == (getattr(torch, dtype), view.shape)
        assert view.all()
        assert np.count_nonzero(whole) == view.size


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (read_only(np.arange(3.0)), "read-only"),
        (Foreign(read_only(np.arange(3.0))), "read-only"),
        (np.arange(2.0, -1, -1)[::-1], "negative strides"),
        (Foreign(np.arange(2.0, -1, -1)[::-1]), "negative strides"),
        (np.arange(3, dtype=np.dtype("f4").newbyteorder()), "byte order"),
        (np.array([(0, 0), (0, 1), (0, 2)], "u1,f4")["f1"], "unaligned"),
    ],
)
def test_some_buffers_can_only_be_read(buffer, cause):
    assert as_tensor(buffer).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=cause):
        as_tensor(buffer, writable=True)


def test_a_read_only_array_is_shared_and_kept_alive():
    array = read_only(np.full(1 << 20, 7, np.complex64))
    tensor, address = as_tensor(array), array.ctypes.data
    del array
    gc.collect()
    assert (tensor.data_ptr(), tensor[-1]) == (address, 7)


def test_a_dtype_that_numpy_lacks():
    values = torch.zeros(2, dtype=torch.bfloat16)
    as_tensor(Foreign(values), writable=True).fill_(3)
    assert values.tolist() == [3, 3]
    assert [is_buffer(x) for x in (Foreign(values), np.ones(1), values, [1])] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (np.array(["a"]), "U1, for which torch has no dtype"),
        (np.array([None]), "object"),
        (np.zeros(1, "M8[s]"), "datetime64"),
        (np.zeros(1, "i4,f4"), "no dtype"),
        (np.ma.array([1], mask=[True]), "mask would be lost"),
        (Foreign(np.array(["a"])), "a Foreign that torch cannot view"),
    ],
)
def test_elements_that_torch_lacks(buffer, cause):
    with pytest.raises(TypeError, match=cause):
        as_tensor(buffer)
