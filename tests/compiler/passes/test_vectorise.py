"""On a CPU, consecutive units run as the lanes of one vector loop."""

import numpy as np
import pytest
from support.devices import DEVICES
from support.random_programs import compare, independent

import cubec
from cubec.compiler.passes import vectorise

pytestmark = pytest.mark.parametrize("device", [name for name in DEVICES if name == "opencl"], indirect=True)
RANDOM = np.random.default_rng(0)


@pytest.fixture
def run(device, monkeypatch):
    """Compares a kernel's arrays with the interpreter's, and gives the source that ran."""
    device, sources = cubec.device(device), []
    if not device.is_cpu:
        pytest.skip("this OpenCL device is no CPU")
    load = device.load
    monkeypatch.setattr(device, "load", lambda generated: sources.append(generated.source) or load(generated))

    def compared(source, *calls):
        kernel = cubec.compile(source).main
        for arguments in calls:
            ours, theirs = ([np.copy(it) if np.ndim(it) else it for it in arguments] for _ in range(2))
            kernel.using(device=device)(*ours)
            kernel.using(device="interp")(*theirs)
            for actual, expected in zip(ours, theirs, strict=True):
                np.testing.assert_array_equal(actual, expected)
        return sources[0]

    return compared


def numbers(*shape, dtype="f4"):
    return RANDOM.integers(0, 50, shape).astype(dtype)


def is_vectorised(source):
    return "reqd_work_group_size(1, 1, 1)" in source and "_x8_" in source


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_a_stencil_moves_whole_lines_and_tests_nothing_in_its_interior(run, dtype):
    source = """
        #[launch(over = out.shape())] #[require(u.shape() == out.shape())]
        kernel fn main<T: Numeric>(u: &Tensor<T>, out: &mut Tensor<T>) {
            let (z, y, x) = POS;
            out[POS] = u[z - 1, y, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 9];
        }
    """
    shapes = (3, 6, 61), (2, 5, 16), (2, 2, 2061), (1, 1, 1)
    code = run(source, *[(numbers(*shape, dtype=dtype), numbers(*shape, dtype=dtype)) for shape in shapes])
    interior = code[code.rindex("for (") : code.index("} else {", code.rindex("for ("))]
    assert interior.count("load_buffer") == 4 and "_some_" not in interior and "gather" not in interior


def test_indices_that_step_only_in_most_vectors(run):
    source = """
        #[launch(units = out.shape(1))]
        kernel fn main(x: &Array<i16>, out: &mut Tensor<i16>, width: usize) {
            let i = ABSOLUTE_POS;
            out[0, i] = x[clamp(i as i32 - 3, 0, x.len() as i32 - 1)];
            out[1, i] = x[i % width * 3 + i / width];
            out[2, i] = x[(i + width - 1) % x.len()];
            out[3, i] = x[x.len() - 1 - i] + x[i * width] + x[i / 16];
            out[4, out.shape(1) - 1 - i] = x[2 * i + 1] / x[i] % (i as i16 - 20);
        }
    """
    calls = [(numbers(length, dtype="i2"), numbers(5, 75, dtype="i2"), width) for length, width in ((200, 19), (30, 1))]
    assert is_vectorised(run(source, *calls))


def test_an_index_that_comes_from_an_infinite_product(run):
    source = """
        #[launch(units = out.len())]
        kernel fn main(x: &Array<f32>, out: &mut Array<f32>, scale: f32) {
            out[ABSOLUTE_POS] = x[ABSOLUTE_POS + min(scale * f32::INFINITY, 3.0) as usize];
        }
    """
    assert is_vectorised(run(source, (numbers(50), numbers(36), 2.0)))


def test_lanes_that_part_keep_their_own_variables_and_arrays(run):
    source = """
        #[launch(units = out.len())]
        kernel fn main(x: &Array<u32>, out: &mut Array<u32>, total: &mut Array<Atomic<u32>>) {
            let (mut n, mut steps, mut seen) = (x[ABSOLUTE_POS], 0, [0u32; 4]);
            if n == 7 { return; }
            'outer: for round in 0..3 {
                while n > 1 {
                    n = if n % 2 == 0 { n / 2 } else { 3 * n + 1 };
                    steps += 1;
                    if n % 5 == round { continue; }
                    if n > 5000 { break 'outer; }
                    seen[steps % 4] += n / steps;
                }
                for k in (round..x[ABSOLUTE_POS] % 9).step_by(2) { n += k * seen[round]; }
            }
            total[steps % 2].fetch_add(n);
            out[ABSOLUTE_POS] = steps + seen[0] - seen[3];
        }
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectorise, "_pays", lambda *_: True)
        assert is_vectorised(run(source, (numbers(101, dtype="u4"), numbers(101, dtype="u4"), np.zeros(2, "u4"))))


def test_a_lock_is_not_taken_by_lanes_in_step(run, device):
    source = """
        #[launch(over = (5, 20))]
        kernel fn main(lock: &mut Array<Atomic<u32>>, count: &mut Array<Atomic<u32>>) {
            while lock[0].compare_exchange(0, 1) != 0 {}
            count[0].store(count[0].load() + 1);
            lock[0].store(0);
        }
    """
    count = np.zeros(1, "u4")
    cubec.compile(source, device=device).main(np.zeros(1, "u4"), count)
    assert count[0] == 100


def test_a_loop_of_gathers_stays_scalar(run):
    source = """
        #[launch(units = y.len())]
        kernel fn main(starts: &Array<u32>, columns: &Array<u32>, x: &Array<f32>, y: &mut Array<f32>) {
            for at in starts[ABSOLUTE_POS]..starts[ABSOLUTE_POS + 1] { y[ABSOLUTE_POS] += x[at] * x[columns[at]]; }
        }
    """
    starts = np.sort(numbers(21, dtype="u4"))
    assert not is_vectorised(run(source, (starts, numbers(50, dtype="u4"), numbers(50), numbers(20))))


@pytest.mark.parametrize("seed", range(2))
def test_random_programs(device, seed):
    ((programs, devices),) = independent.seeded(seed, 2, [device])
    for failure in compare.check(programs, devices):
        pytest.fail(compare.describe(programs, compare.shrink(programs, failure, 30)), pytrace=False)
