"""The kernels for a CPU's vector registers, and operations on host arrays where they lie."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.devices import DEVICES
from support.ops_cases import floats

import cubec
from cubec import ops
from cubec.library.ops import calls

pytestmark = pytest.mark.parametrize("device", [name for name in DEVICES if name == "opencl"], indirect=True)


@pytest.fixture
def cpu(device):
    if not (device := cubec.device(device)).works_in_place:
        pytest.skip("this OpenCL device is not PoCL's CPU")
    return device


@pytest.fixture
def copies(cpu, monkeypatch):
    """The directions of the copies that are made."""
    made = []
    for name in "copy_in", "copy_out":
        copy = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda *given, name=name, copy=copy: made.append(name) or copy(*given))
    return made


@pytest.mark.parametrize(
    ("shape", "axis", "kernel"),
    [
        ((301, 1001), None, "along"),
        ((3001, 1001), None, "along"),
        ((3, 101, 77), 2, "along"),
        ((1001, 30), 1, "each"),
        ((1001, 30), 0, "each"),
        ((3, 300, 517), 1, "across"),
        ((5003, 300), 0, "across"),
    ],
)
def test_sums_and_means(cpu, launched, shape, axis, kernel):
    x = floats(*shape) + 1
    assert_allclose(ops.sum(x, axis, device=cpu), x.sum(axis, "f8"), rtol=2e-6)
    assert launched[0] == kernel and len(launched) <= 2
    assert_allclose(ops.mean(x, axis, device=cpu), x.mean(axis, "f8"), rtol=2e-6)


def test_a_few_long_columns_do_not_take_a_lane_each(cpu, launched):
    x = floats(9001, 2) + 1
    assert_allclose(ops.sum(x, 0, device=cpu), x.sum(0, "f8"), rtol=2e-6)
    assert launched[0] != "each"


def test_a_long_sum_keeps_its_digits(cpu):
    assert_allclose(ops.sum(np.full(1 << 23, 0.1, "f4"), device=cpu), float(np.float32(0.1)) * (1 << 23), rtol=5e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 2**-11 + 1e-5)])
@pytest.mark.parametrize(("length", "kernel"), [(4099, "along"), (21, "each")])
def test_softmax_with_masks_and_in_place(cpu, launched, dtype, tolerance, length, kernel):
    x = floats(20000 // length + 8, length, dtype=dtype)
    x[0, ::2], x[1], x[2, -1], x[3, 0], x[4] = -np.inf, -np.inf, np.nan, np.inf, x[4] + 1000
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype("f8") - x.max(1, keepdims=True))
    expected = powers / powers.sum(1, keepdims=True)
    assert_allclose(ops.softmax(x, device=cpu), expected, rtol=tolerance, atol=1e-7)
    assert ops.softmax(x, out=x, device=cpu) is x
    assert_allclose(x, expected, rtol=tolerance, atol=1e-7)
    assert launched == [kernel] * 2


def test_softmax_counts_the_end_of_a_row_once(cpu):
    for length in range(24, 50):
        x = floats(700, length)
        x[::2, -1] += 5
        powers = np.exp(x.astype("f8"))
        assert_allclose(ops.softmax(x, out=x, device=cpu), powers / powers.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("shape", [(1 << 23,), (1 << 20, 2)])
def test_a_long_softmax_keeps_its_digits(cpu, shape):
    x = np.zeros(shape, "f4")
    x[0] = 0.6
    power = np.exp(-float(x.flat[0]))
    assert_allclose(ops.softmax(x, 0, device=cpu)[0], 1 / (1 + (len(x) - 1) * power), rtol=4e-6)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_a_transposed_copy(cpu, dtype):
    x = np.random.default_rng(0).integers(0, 200, (2, 131, 150)).astype(dtype).transpose(0, 2, 1)
    assert_array_equal(ops.contiguous(x, device=cpu), x)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_host_arrays_are_not_copied_and_calls_repeat(cpu, copies, launched, monkeypatch, library, is_transposed):
    monkeypatch.setattr(calls, "_tracers", {})
    convert = pytest.importorskip(library).asarray
    for rows in 144, 160, 176:
        x = floats(rows, 128).T if is_transposed else floats(rows, 128)
        given, out = convert(x), convert(np.empty(x.shape, "f4"))
        result = ops.contiguous(given, device=cpu)
        assert type(result) is type(given) and ops.contiguous(given, out=out, device=cpu) is out
        assert_array_equal(result, x)
        assert_array_equal(out, x)
    assert not copies and len(launched) <= 4


def test_an_out_that_overlaps_its_operand_is_written_last(cpu):
    x = floats(144, 144)
    expected = x.T.copy()
    assert_array_equal(ops.contiguous(x.T, out=x, device=cpu), expected)


def test_memory_that_comes_back_is_read_afresh(cpu):
    x = np.zeros(1 << 20, "f4")
    for value in range(4):
        x[:] = value
        x.flags.writeable = value % 2 == 0
        assert ops.sum(x, device=cpu) == ops.sum(x.copy(), device=cpu) == value << 20
        x.flags.writeable = True


def test_a_launch_has_read_a_host_array_when_it_returns(cpu, copies):
    kernel = cubec.compile("""
        #[launch(units = x.len())]
        kernel fn main(x: &Array<f32>, out: &mut Array<f32>) { out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + 1.0; }
    """).main
    x, out = np.ones(1 << 20, "f4"), cpu.empty(1 << 20)
    kernel(x, out)
    x[:] = 5
    assert not copies and (out.numpy() == 2).all()
    # It does not start at a multiple of 16 bytes, and the other has gaps.
    kernel.using(device=cpu)(x[1:9], x[100:116:2])
    assert x[99:103].tolist() == [5, 6, 5, 6]


def test_an_interrupted_launch_has_let_go_of_its_host_arrays(cpu, monkeypatch):
    source = """
        #[launch(units = x.len())]
        kernel fn main(x: &mut Array<u32>, rounds: u32) {
            for _ in 0..rounds { x[ABSOLUTE_POS] = x[ABSOLUTE_POS] * 3 | 1; }
        }
    """
    kernel, x = cubec.compile(source, device=cpu).main, np.zeros(4, "u4")
    kernel(x, 0)
    enqueue, events = (cl := pytest.importorskip("pyopencl")).enqueue_nd_range_kernel, []

    def interrupted(*arguments):
        events.append(enqueue(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kernel(x, 20_000_000)
    assert events[0].command_execution_status == cl.command_execution_status.COMPLETE


def test_an_interrupted_operation_holds_its_operand_while_that_is_read(cpu, monkeypatch):
    ops.sum(np.ones(1 << 23, "f4"), device=cpu)
    enqueue, events = (cl := pytest.importorskip("pyopencl")).enqueue_nd_range_kernel, []

    def interrupted(*arguments):
        events.append(enqueue(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", interrupted)
    x, statuses = np.ones(1 << 23, "f4"), []
    weakref.finalize(x, lambda: statuses.append(events[0].command_execution_status))
    with contextlib.suppress(KeyboardInterrupt):
        ops.sum(x, device=cpu)
    del x
    gc.collect()
    assert statuses == [cl.command_execution_status.COMPLETE]
