"""What a launch takes from Python, and what it refuses."""

import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec

SOURCE = """
    struct Pair<T> { a: T, b: T }
    struct Strip { data: &Array<f32>, scale: f32 }
    enum Shape { Dot, Circle(f32), Box { w: f32, h: i8 } }
    const CORNER: Pair<i32> = Pair { a: 3, b: 4 };

    #[launch(units = out.len())]
    kernel fn fill<T: Scalar>(value: T, out: &mut Array<T>) { out[ABSOLUTE_POS] = value; }
    #[launch(units = out.len())]
    kernel fn flat<T: Scalar>(x: &Array<T>, out: &mut Array<T>) { out[ABSOLUTE_POS] = x[ABSOLUTE_POS]; }
    #[launch(over = out.shape())]
    kernel fn copy<T: Scalar>(x: &Tensor<T>, out: &mut Tensor<T>) { out[POS] = x[POS]; }
    #[launch(units = 1)]
    kernel fn parts<T: Numeric>(pair: Pair<T>, both: (u8, bool), taps: [f32; 3], at: usize, shape: Shape,
                                extra: Option<f32>, strip: Strip, out: &mut Array<f32>) {
        out[0] = (pair.a - pair.b) as f32;
        out[1] = if both.1 { both.0 as f32 } else { -1.0 };
        out[2] = taps[at];
        out[3] = match shape { Shape::Dot => 0.5, Shape::Circle(r) => r, Shape::Box { w, h } => w * h as f32 };
        out[4] = extra.unwrap_or(-7.0);
        out[5] = strip.data[1] * strip.scale;
    }
    #[launch(units = 1)]
    kernel fn inverse(out: &mut Array<u32>, comptime x: f32) { out[0] = bitcast::<u32>(x); }
    #[launch(units = 1)]
    kernel fn width<T: Scalar>(x: &Tensor<Line<T>>, out: &mut Array<u32>) {
        out[0] = LINE_SIZE as u32 + x[0, 0][0] as u32;
    }
    #[launch(units = n)]
    #[require(limit > 0 && n <= limit, "the table is only so long")]
    kernel fn count(n: i32, limit: i32, out: &mut Array<Atomic<u32>>) { out[0].fetch_add(1); }
    kernel fn bare(out: &mut Array<u32>) { out[ABSOLUTE_POS] = (CUBE_DIM * 1000 + CUBE_POS) as u32; }
    #[launch(units = a.lines())]
    kernel fn mixed(a: &mut Array<Line<f32>>, b: &mut Array<f32>) {
        a[ABSOLUTE_POS] += 1.0;
        b[ABSOLUTE_POS * LINE_SIZE] *= 10.0;
    }
"""


@pytest.fixture
def k(build):
    return build(SOURCE)


def test_structs_tuples_arrays_enums_and_options(k):
    out, strip = np.zeros(6, "f4"), k.Strip(data=np.array([1, 2], "f4"), scale=3)
    k.parts(k.Pair(9, 2), (200, True), [1, 2, 3], 2, k.Shape.Box(w=1.5, h=-2), None, strip, out)
    assert out.tolist() == [7, 200, 3, -3, -7, 6]
    k.parts(k.Pair(a=0.5, b=2), (1, False), np.array([4.0, 5, 6]), 3, k.Shape.Circle(8), 2, out=out, strip=strip)
    assert out.tolist() == [-1.5, -1, 0, 8, 2, 6]
    k.parts(k.CORNER, (1, True), (1, 2, 3), 0, k.Shape.Dot, 0.0, strip, out, T="i32")
    assert out.tolist() == [-1, 1, 1, 0.5, 0, 6]


@pytest.mark.parametrize(
    "dtype, value",
    [("?", True), ("i1", -128), ("u2", 65535), ("u4", 2**32 - 1), ("f2", 0.1), ("f4", -0.0), ("f4", 7)]
    + [(each, -0.3) for each in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)],
)
def test_a_number_takes_its_parameters_type(k, dtype, value):
    out = np.ones(5).astype(dtype)
    k.fill(value, out)
    assert out.tobytes() == np.full(5, value).astype(dtype).tobytes()


@pytest.mark.parametrize(
    "dtype, value",
    [("i1", 128), ("u4", -1), ("i4", 1.0), ("f2", 1e5), ("f4", 10**400), ("?", 1), ("f4", True), ("f4", "1")],
)
def test_a_number_that_does_not_fit_is_refused(k, dtype, value):
    with pytest.raises(cubec.LaunchError, match="`value`"):
        k.fill(value, np.zeros(1, dtype))


def test_comptime_values_that_python_equates_stay_apart(k):
    out = np.zeros(1, "u4")
    for value, bits in (0.0, 0), (-0.0, 2**31), (1, 0x3F800000):
        k.inverse(out, x=value)
        assert out[0] == bits
    with pytest.raises(cubec.LaunchError, match="`x`"):
        k.inverse(out, x=True)


@pytest.mark.parametrize(
    "cut", [lambda a: a.T, lambda a: a[::-1, ::-2], lambda a: a.astype(">i4"), lambda a: np.asfortranarray(a)[1:]]
)
def test_host_arrays_of_any_strides_and_byte_order(k, cut):
    x, backing = cut(np.arange(24, dtype="i4").reshape(4, 6)), np.zeros((4, 6), "i4")
    flat, out = np.zeros(x.size, "i4"), cut(backing)
    k.flat(x, flat)
    k.copy(x, out)
    assert_array_equal(flat, x.ravel())
    assert_array_equal(out, x)
    assert np.count_nonzero(backing) <= x.size


def test_a_broadcast_and_a_rank_0_array_can_be_read(k):
    out, single = np.zeros((2, 3), "f4"), np.zeros((), "f4")
    k.copy(np.broadcast_to(np.arange(3, dtype="f4"), (2, 3)), out)
    k.copy(np.array(5, "f4"), single)
    assert out.tolist() == [[0, 1, 2]] * 2 and single == 5


def test_interleaved_parts_of_one_buffer_do_not_overlap(k, device):
    host = np.arange(10, dtype="u1")
    resident = cubec.device(device).tensor(host)
    k.copy(host[::2], host[1::2])
    k.copy(resident[::2], resident[1::2])
    assert host.tolist() == resident.numpy().tolist() == [0, 0, 2, 2, 4, 4, 6, 6, 8, 8]


def test_one_array_as_lines_and_as_scalars(k):
    x = np.arange(8, dtype="f4")
    k.mixed.using(line_size=4)(x, x)
    assert x.tolist() == [10, 2, 3, 4, 50, 6, 7, 8]


def test_the_line_size_is_the_widest_that_the_argument_allows(k, device):
    gpu, out = cubec.device(device), np.zeros(1, "u4")
    x = gpu.zeros((4, 32), "u8")
    for part, width in [
        (x, 16),
        (x[:, 8:], 8),
        (x[:, :6], 2),
        (x[:, ::2], 1),
        (x.T, 1),
        (gpu.zeros((4, 20), "u8")[:, :16], 4),
    ]:
        k.width(part, out)
        assert out[0] == width
    with pytest.raises(cubec.LaunchError, match=r"`x`.*lines of 16"):
        k.width.using(line_size=16)(x[:, 8:], out)


def test_geometry_from_the_caller(k, device):
    out = np.zeros(7, "u4")
    k.bare.using(cubes=3, cube_dim=2)(out)
    assert out.tolist() == [2000, 2000, 2001, 2001, 2002, 2002, 0]
    k.bare.using(cubes=cubec.device(device).tensor(np.array([2, 1, 1], "u4")), cube_dim=1)(out)
    assert out.tolist()[:3] == [1000, 1001, 2001]
    out[:] = 0
    k.bare.using(units=5)(out)
    assert np.count_nonzero(out) == 5


def repeated():
    return np.lib.stride_tricks.as_strided(np.zeros(4, "f4"), (3, 2), (4, 4))


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda k, x: k.fill(1.0), "`out`"),
        (lambda k, x: k.fill(1.0, x, 3), "3 arguments"),
        (lambda k, x: k.fill(1.0, otu=x), "did you mean `out`"),
        (lambda k, x: k.fill(1.0, x, value=2.0), "`value`.*twice"),
        (lambda k, x: k.fill(1.0, [1.0]), "`out`"),
        (lambda k, x: k.fill(x, x), "`value`"),
        (lambda k, x: k.fill(1.0, x, T="f16"), "`out` holds f32"),
        (lambda k, x: k.fill(1.0, x, T="f33"), "`T`"),
        (lambda k, x: k.fill(1.0, x.astype("c8")), "Complex<f32>.*`out`"),
        (lambda k, x: k.fill(1.0, x.astype("U8")), "`out` has the dtype <U8"),
        (lambda k, x: k.fill(1.0, np.ma.array(x)), "`out`.*mask"),
        (lambda k, x: k.fill(1.0, repeated()), "`out` repeats"),
        (lambda k, x: k.copy(x.T, x), "`x` overlaps `out`"),
        (lambda k, x: k.flat(x.view("i4"), x), "`out`"),
        (lambda k, x: k.width(x[0], np.zeros(1, "u4")), "`x` has rank 1"),
        (lambda k, x: k.count(-1, 5, np.zeros(1, "u4")), "`units = n` gives -1"),
        (lambda k, x: k.count(6, 5, np.zeros(1, "u4")), "only so long.*limit = 5, n = 6"),
        (lambda k, x: k.bare(x.view("u4")), "using"),
        (lambda k, x: k.bare.using(cubes=2)(x.view("u4")), "cube_dim"),
        (lambda k, x: k.fill.using(line_sise=2), "did you mean `line_size`"),
        (lambda k, x: k.fill.using(units=-1), "`units`"),
        (lambda k, x: k.Pair(a=1), "`b`"),
        (lambda k, x: k.Pair(a=1, b=2, c=3), "`c`"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(k, call, words):
    x = np.ones((2, 2), "f4")
    with pytest.raises(cubec.LaunchError, match=f"(?s){words}"):
        call(k, x)
    assert (x == 1).all()


def test_a_device_tensor_with_gaps_is_no_array(k, device):
    x = cubec.device(device).zeros((4, 4), "f32")
    for part in x[:, :2], x.T:
        with pytest.raises(cubec.LaunchError, match="`out` has gaps"):
            k.fill(1.0, part)
    k.fill(1.0, x[1:3])
    assert x.numpy().sum(1).tolist() == [0, 4, 4, 0]


def test_arguments_on_two_devices_are_refused(k, device):
    other = cubec.device("interp", plane_dim=2).zeros(4, "f32")
    with pytest.raises(cubec.LaunchError, match=r"`x` is on .* `out` is on"):
        k.flat(cubec.device(device).zeros(4, "f32"), other)


def test_more_buffers_than_the_target_binds():
    names = [f"b{at}" for at in range(9)]
    k = cubec.compile(f"#[launch(units = 1)] kernel fn main({', '.join(f'{n}: &mut Array<f32>' for n in names)}) {{}}")
    with pytest.raises(cubec.UnsupportedError, match=r"9 buffers.*limit is 8"):
        k.main.emit("wgsl", *(np.zeros(1, "f4") for _ in names))


def test_host_tensors_of_pytorch_and_dlpack(k):
    torch = pytest.importorskip("torch")

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, out = torch.arange(6).reshape(2, 3).bfloat16(), torch.zeros(3, 2, dtype=torch.bfloat16)
    k.copy(x.T, out)
    assert torch.equal(out, x.T) and out._version == 1
    backing = np.zeros((2, 3), "f4")
    k.copy(Foreign(x.float()), Foreign(backing))
    assert backing.tolist() == x.tolist()


def test_threads_share_a_kernel(k):
    outs = [np.zeros(50 + at, "i4") for at in range(4)]
    threads = [threading.Thread(target=lambda at=at: [k.fill(at + 1, outs[at]) for _ in range(20)]) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(out.tolist()) for out in outs] == [{1}, {2}, {3}, {4}]


def test_a_module_names_what_it_has(k):
    assert {"fill", "Pair", "Shape", "CORNER"} <= set(dir(k))
    assert (k.CORNER.a, repr(k.Shape.Box(1, 2))) == (3, "Shape.Box(w=1, h=2)")
    with pytest.raises(AttributeError, match="did you mean `fill`"):
        k.fil  # noqa: B018
