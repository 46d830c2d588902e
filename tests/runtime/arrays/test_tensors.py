"""Devices, their tensors, and the pool behind them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec

CUTS = [np.s_[1], np.s_[1:, ::2], np.s_[..., -1], np.s_[:, None, 2:99], np.s_[5:], np.s_[2, 3, 4], np.s_[()]]


@pytest.mark.parametrize("dtype", ["u1", "f4", ml_dtypes.bfloat16])
def test_slices_and_transposes_match_numpy(device, dtype):
    host = np.arange(105).reshape(3, 5, 7).astype(dtype)
    tensor = cubec.device(device).tensor(host)
    for cut in CUTS:
        for ours, theirs in (tensor[cut], host[cut]), (tensor[cut].T, host[cut].T):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert_array_equal(ours.numpy(), theirs)
    assert tensor.T.strides == (1, 7, 35)
    assert_array_equal(tensor.reshape(-1, 7).numpy(), host.reshape(-1, 7))


@pytest.mark.parametrize(
    "cut", [np.s_[::-1], np.s_[3], np.s_[0, 0], [0, 1], 1.5, True, np.s_[::0], np.s_[:1.5], np.ones(2, int)]
)
def test_indices_that_a_tensor_refuses(cut):
    with pytest.raises(IndexError) as caught:
        cubec.device("interp").zeros(3)[cut]
    assert isinstance(caught.value, cubec.Error)


def test_tensors_compare_as_arrays_do():
    values = cubec.device("interp").tensor(np.arange(6, dtype="f4"))
    total = cubec.ops.sum(values)
    assert total == 15.0 and 15 == total and total != 14 and 14 < total <= 15 and total >= values[5]  # noqa: SIM300
    assert (values == values).all() and (values[:2] == [0, 2]).tolist() == [True, False]
    assert 5 in values.reshape(2, 3) and 6 not in values
    assert total not in (None, object()) and {total: 1}[total] == 1


ODD = {
    "load": lambda gpu: cubec.load(None),
    "null in a path": lambda gpu: cubec.load("a\0.cube"),
    "ragged": lambda gpu: gpu.tensor([[1], [1, 2]]),
    "text": lambda gpu: gpu.tensor("abc"),
    "huge": lambda gpu: gpu.tensor(10**30),
    "rank": lambda gpu: gpu.zeros((1,) * 100),
    "huge and empty": lambda gpu: gpu.zeros((0, 2**70)),
    "reshape": lambda gpu: gpu.zeros(6).reshape(4),
    "reshape by text": lambda gpu: gpu.zeros(6).reshape("6"),
    "reshape with gaps": lambda gpu: gpu.zeros(6)[::2].reshape(3),
    "transpose": lambda gpu: gpu.zeros((2, 3)).transpose(0, 0),
    "transpose by floats": lambda gpu: gpu.zeros((2, 3)).transpose(1.0, 0.0),
    "iterating one value": lambda gpu: list(gpu.zeros(())),
    "comparing other shapes": lambda gpu: gpu.zeros(2) == gpu.zeros(3),
    "comparing a huge number": lambda gpu: gpu.zeros(2) == 10**400,
    "int of NaN": lambda gpu: int(gpu.tensor(np.float32("nan"))),
    "plane_dim": lambda gpu: cubec.device("interp", plane_dim=np.ones(2)),
    "arch": lambda gpu: cubec.device("interp", arch=10**5000),
    "target": lambda gpu: cubec.compile("kernel fn k() {}").k.emit(10**5000),
    "debug": lambda gpu: cubec.compile("kernel fn k() {}").k.using(debug=np.ones(2)),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_arguments_raise_a_cubec_error(name):
    with pytest.raises(cubec.Error):
        ODD[name](cubec.device("interp"))


@pytest.mark.parametrize("axes", [(), (2, 0, 1), ((-1, 0, 1),), ([1, 0, 2],)])
def test_transpose_takes_its_axes_as_numpy_does(axes):
    host = np.arange(24).reshape(2, 3, 4)
    assert_array_equal(cubec.device("interp").tensor(host).transpose(*axes).numpy(), host.transpose(*axes))


def test_a_tensor_of_one_element_is_its_value():
    values = cubec.device("interp").tensor([0.0, 2.5])
    assert (bool(values[:1]), bool(values[1]), int(values[1]), float(values[1:])) == (False, True, 2, 2.5)
    with pytest.raises(ValueError, match="2 elements"):
        bool(values)


def test_memory_is_reused_and_zeros_are_zero_even_so(device):
    gpu = cubec.device(device)
    gpu.release_memory()
    first = gpu.tensor(np.full(1001, 7, "u1"))
    block = first.block
    del first
    second = gpu.zeros(1001, "u8")
    assert second.block is block and not second.numpy().any()


def test_a_slice_keeps_its_memory_alive(device):
    gpu = cubec.device(device)
    part = gpu.tensor(np.arange(8, dtype="f4"))[2:4]
    gpu.zeros(8)
    assert part.numpy().tolist() == [2, 3]


def test_dtypes_by_any_name(device):
    gpu = cubec.device(device)
    names = ["bf16", "i8", "f4", np.float16, "uint32", bool]
    assert [gpu.empty((), name).dtype for name in names] == [ml_dtypes.bfloat16, "i1", "f4", "f2", "u4", "?"]
    for shape, dtype in (-1, "f32"), (2.5, "f32"), (2, "datetime64[s]"), (2, None):
        with pytest.raises(cubec.LaunchError):
            gpu.empty(shape, dtype)


def test_running_out_of_memory_raises_and_the_device_still_works(device):
    gpu = cubec.device(device)
    with pytest.raises(cubec.DeviceError, match="out of device memory"):
        gpu.zeros(2**50, "u8")
    assert gpu.tensor(np.ones(2, "f4")).numpy().sum() == 2


@pytest.mark.parametrize(
    "name, words", [("cdua", "did you mean `cuda`"), ("wgsl", "`wgpu`"), ("opencl:99", "opencl"), (3, "3")]
)
def test_a_device_that_is_absent_says_what_to_do(name, words):
    with pytest.raises(cubec.DeviceError, match=words):
        cubec.device(name)


def test_which_device_runs_a_launch(monkeypatch):
    source = "#[launch(cubes = 1, cube_dim = 1)] kernel fn main(out: &mut Array<u32>) { out[0] = PLANE_DIM as u32; }"
    two, four, eight = (cubec.device("interp", plane_dim=width) for width in (2, 4, 8))
    monkeypatch.setenv("CUBEC_DEVICE", "interp")
    host, resident, seen = np.zeros(1, "u4"), two.zeros(1, "u32"), []
    for kernel in cubec.compile(source).main, (own := cubec.compile(source, device=eight).main), own.using(device=four):
        kernel(host)
        seen.append(host[0])
    own.using(device=four)(resident)
    assert [*seen, resident.numpy()[0]] == [32, 8, 4, 2]
