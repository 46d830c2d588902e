"""`Tensor.astype`, `Tensor.fill` and `t[...] = x`, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import cubec
from cubec.library.ops.contiguous import assignment

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def numbers(*shape, dtype="f4"):
    return (np.arange(np.prod(shape)).reshape(shape) % 101).astype(dtype)


@pytest.mark.parametrize(("old", "new"), [("f4", BF16), ("i2", "f4"), ("f4", "?"), ("?", "f2"), (E4M3, "?")])
def test_astype(gpu, old, new):
    host = np.array([[0, -0.0, 1.5, 2.01], [-3.75, 100.4, 0.25, np.nan if new == "?" else 7]]).astype(old)
    result = gpu.tensor(host).T.astype(np.dtype(new))
    assert (result.dtype, result.strides) == (np.dtype(new), (1, 4))
    assert result.numpy().tobytes() == host.T.astype(new).tobytes()


def test_astype_copies_unless_told_not_to(gpu):
    host = numbers(8, 12)
    tensor = gpu.tensor(host)
    same, rows = tensor.astype("f32"), tensor.T.astype("u8", order="C")
    assert tensor.astype("f32", copy=False) is tensor and rows.strides == (8, 1)
    tensor.fill(-np.inf)
    assert_array_equal(same.numpy(), host)
    assert_array_equal(rows.numpy(), host.T)
    assert (tensor == -np.inf).all() and gpu.zeros((0, 3)).astype("i8").shape == (0, 3)


def test_assignment_from_numbers_host_arrays_and_tensors(gpu):
    host = numbers(5, 8, dtype="i2")
    tensor = gpu.tensor(host)
    for cut, value in [
        (s_[1], -7), (s_[2, 3], 2.9), (s_[1:, ::3], True), (s_[9:], 1), (s_[0], list(range(8))),
        (s_[2:4], np.array([[1.5], [-2.5]])), (s_[None, 3:], numbers(1, 1, 1, 8, dtype=">i2")[..., ::-1]),
    ]:  # fmt: skip
        tensor[cut] = host[cut] = value
        assert_array_equal(tensor.numpy(), host)
    for cut, value in (s_[:2], numbers(8)), (s_[3:], numbers(2, 1)), (s_[..., -1], np.array(9, "f4")):
        tensor[cut], host[cut] = gpu.tensor(value), value
        assert_array_equal(tensor.numpy(), host)


def test_an_overlap_gives_numpys_result(gpu):
    host = numbers(24, 24)
    tensor = gpu.tensor(host)
    for cut, source in [
        (s_[1:], lambda x: x[:-1]), (s_[...], lambda x: x.T), (s_[::2], lambda x: x[1::2]), (s_[...], lambda x: x),
        (s_[:, :4], lambda x: x[:, 3:4]), (s_[5], lambda x: x.view("i4")[5]), (s_[...], lambda x: x[5]),
    ]:  # fmt: skip
        tensor[cut], host[cut] = source(tensor), source(host).copy()
        assert_array_equal(tensor.numpy(), host)


def test_long_rows_with_odd_ends(gpu, monkeypatch):
    monkeypatch.setattr(assignment, "_LARGE", 1000)
    host, other = numbers(3, 1, 512, dtype="u1"), numbers(3, 1, 512, dtype="u1")[::-1]
    tensor, source = gpu.tensor(host), gpu.tensor(other)
    for start, end in (1, 511), (16, 499), (37, 400):
        tensor[..., start:end] = host[..., start:end] = start
        assert_array_equal(tensor.numpy(), host)
        tensor[..., start:end], host[..., start:end] = source[..., start:end], other[..., start:end]
        assert_array_equal(tensor.numpy(), host)


def test_in_a_recording(gpu):
    state, total = gpu.tensor(numbers(8)), gpu.zeros(8, "i32")
    with gpu.record() as step:
        state[1:] = state[:-1]
        state[:1].fill(50)
        total[...] = state.astype("f16")
        with pytest.raises(cubec.LaunchError, match="recording"):
            state[...] = np.ones(8)
    assert not total.numpy().any()
    step.run(times=3)
    assert total.numpy().tolist() == [50, 50, 50, 0, 1, 2, 3, 4]


def test_complex_numbers_convert():
    gpu, host = cubec.device("interp"), numbers(2, 3).T
    z = gpu.tensor(host.T).T.astype("complex64")
    assert z.strides == (1, 3) and z.numpy().tobytes() == host.astype("c8").tobytes()
    z[1] = 2 - 1j
    assert z.astype(z.dtype, order="C").numpy().tolist() == [[0, 3], [2 - 1j, 2 - 1j], [2, 5]]
    z[...] = z.imag
    assert z.numpy().tolist() == [[0, 0], [-1, -1], [0, 0]]
    assert z[1, 0].astype(complex).numpy().tobytes() == np.complex128(-1).tobytes()


def test_a_record_is_filled_in_a_recording_and_spares_the_bytes_between_its_fields(gpu):
    host = np.ones(3, [("a", "f4"), ("kept", "i4"), ("b", "i2", 2), ("last", "f4")])
    tensor = gpu.tensor(host)
    with gpu.record() as step:
        tensor.view(host[["a", "b"]].dtype)[1:].fill((2.5, (3, 4)))
    step.run()
    host[["a", "b"]][1:] = 2.5, (3, 4)
    assert tensor.numpy().tobytes() == host.tobytes()


@pytest.mark.parametrize("dtype", [">i4", ">c8", [("a", ">i4", 2)]])
def test_bytes_cannot_be_viewed_in_another_order(dtype):
    with pytest.raises(ValueError, match="little-endian"):
        cubec.device("interp").zeros(4).view(dtype)


def test_from_other_libraries_and_devices(gpu):
    torch, tensor = pytest.importorskip("torch"), gpu.zeros((2, 4))
    tensor[0] = torch.arange(4, dtype=torch.bfloat16)
    tensor[1] = cubec.device("interp").tensor(np.int64([4, 5, 6, 7]))
    assert_array_equal(tensor.numpy(), numbers(2, 4))


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (256, OverflowError), (np.nan, ValueError), ("text", ValueError), (None, TypeError), ([1, 2], ValueError),
        ([[1], [1, 2]], ValueError), (np.ones((2, 3)), ValueError), (np.ma.ones(3), TypeError),
    ],
)  # fmt: skip
def test_a_refused_value_changes_nothing(value, kind):
    tensor = cubec.device("interp").zeros(3, "u8")
    for write in tensor.fill, lambda x: tensor.__setitem__(..., x):
        with pytest.raises(kind) as caught:
            write(value)
        assert isinstance(caught.value, cubec.Error) and not tensor.numpy().any()
