"""What the opencl device makes of a driver's answers, which a mock changes."""

import numpy as np
import pytest
from support.devices import DEVICES

import cubec

cl = pytest.importorskip("pyopencl", reason="missing driver: the pyopencl package")

from cubec.runtime.devices import opencl  # noqa: E402

FLOATS, KERNEL = cl.device_fp_config, cl.kernel_work_group_info
NVIDIA = 0x10DE

pytestmark = pytest.mark.parametrize("device", [name for name in DEVICES if name == "opencl"], indirect=True)


@pytest.fixture
def mocked(device, monkeypatch):
    """Opens the device again. It lacks those float flags, and gives those answers."""

    def opened(lacks=0, **answers):
        adapter = opencl.adapters()[0]
        for name, answer in {"single_fp_config": adapter.handle.single_fp_config & ~lacks, **answers}.items():
            monkeypatch.setattr(cl.Device, name, answer)
        return opencl.open_device(0, adapter)

    return opened


def run(device, value, x, attribute="", element="T"):
    source = f"""
        #[launch(cubes = 1, cube_dim = 64)] {attribute}
        kernel fn main<T: Numeric>(x: &mut Array<{element}>) {{
            let (a, b) = (x[UNIT_POS], x[UNIT_POS + 64]);
            x[UNIT_POS] = {value};
        }}
    """
    cubec.compile(source, device=device).main(x)
    return x


@pytest.mark.parametrize("value", ["a * b", "max(a, b)", "select(a < b, a, b)", "floor(a)", "exp(a)"])
def test_float_arithmetic_is_refused_without_subnormals(mocked, value):
    x = np.full(128, 1e-40, "f4")
    with pytest.raises(cubec.UnsupportedError, match="subnormals"):
        run(mocked(FLOATS.DENORM), value, x)
    assert (x == np.float32(1e-40)).all()


@pytest.mark.parametrize(
    ("value", "dtype", "attribute", "expected"),
    [("a * b", "i4", "", 9), ("a * b", "f2", "", 9), ("-b", "f4", "", -3), ("a * b", "f4", "#[fast_math]", 9)],
)
def test_what_needs_no_subnormals_runs_without_them(mocked, value, dtype, attribute, expected):
    assert run(mocked(FLOATS.DENORM), value, np.full(128, 3, dtype), attribute)[0] == expected


@pytest.mark.parametrize(("element", "lanes"), [("T", 1), ("Line<T, 4>", 4)])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_division_goes_through_f64_where_it_would_be_misrounded(mocked, monkeypatch, dtype, element, lanes):
    device, sources = mocked(FLOATS.CORRECTLY_ROUNDED_DIVIDE_SQRT), []
    if "f64" not in device.features:
        pytest.skip("this device has no f64")
    load = device.load
    monkeypatch.setattr(device, "load", lambda generated: sources.append(generated.source) or load(generated))
    a, b = x = np.random.default_rng(0).uniform(0.1, 9, (2, 64 * lanes)).astype(dtype)
    assert run(device, "sqrt(a / b)", x.flatten(), element=element)[: a.size].tolist() == np.sqrt(a / b).tolist()
    assert "sqrt((double)" in sources[0] or "sqrt(convert_double" in sources[0]


@pytest.mark.parametrize("value", ["a / b", "sqrt(a)"])
def test_division_is_refused_where_there_is_no_f64_either(mocked, value):
    device = mocked(FLOATS.CORRECTLY_ROUNDED_DIVIDE_SQRT, extensions="")
    with pytest.raises(cubec.UnsupportedError, match="does not round correctly"):
        run(device, value, np.ones(128, "f4"))
    assert run(device, "a + b", np.ones(128, "f4"))[0] == 2


@pytest.mark.parametrize("flag", ["INF_NAN", "ROUND_TO_NEAREST"])
def test_a_device_without_ieee_floats_does_not_open(mocked, flag):
    with pytest.raises(cubec.DeviceError, match="infinities"):
        mocked(getattr(FLOATS, flag))


def kernels_answer(monkeypatch, question, answer):
    ask = cl.Kernel.get_work_group_info
    monkeypatch.setattr(
        cl.Kernel, "get_work_group_info", lambda self, what, on: answer if what == question else ask(self, what, on)
    )


@pytest.mark.parametrize(
    ("question", "answer", "words"),
    [(KERNEL.WORK_GROUP_SIZE, 32, "at most 32 units, not 64"), (KERNEL.LOCAL_MEM_SIZE, 1 << 40, "of shared memory")],
)
def test_a_kernel_past_its_own_limits_is_refused(mocked, monkeypatch, question, answer, words):
    kernels_answer(monkeypatch, question, answer)
    x = np.ones(128, "f4")
    with pytest.raises(cubec.UnsupportedError, match=words):
        run(mocked(vendor_id=0), "cube_uniform(a) + b", x)
    assert (x == 1).all()


def test_the_limit_that_nvidia_gives_for_a_kernel_is_not_believed(mocked, monkeypatch):
    kernels_answer(monkeypatch, KERNEL.WORK_GROUP_SIZE, 32)
    assert run(mocked(vendor_id=NVIDIA), "cube_uniform(a) + b", np.ones(128, "f4"))[0] == 2


def test_pocl_is_asked_for_a_binary_only_when_a_kernel_comes_again(mocked, monkeypatch):
    device, kinds = mocked(), []
    if not device.precautions.is_pocl:
        pytest.skip("another driver gives its binary at no cost")
    built = device._built
    monkeypatch.setattr(device, "_built", lambda options, *code: kinds.append(len(code)) or built(options, *code))
    source = "__kernel void seen_three_times(__global int* x) { *x = 3; }"
    with device._compiling():
        names = [device._program(source, device.options).kernel_names for _ in range(3)]
    # Source is one argument, and a binary comes with its device.
    assert kinds == [1, 1, 2] and names == ["seen_three_times"] * 3
