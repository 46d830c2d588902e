"""Each form of a block kernel against NumPy. A kernel stores its results one after another, along a leading axis."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubec
from cubec import layout, tile


def small(*shape, dtype="f4", seed=0):
    """Whole numbers, so that sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def numbered(*shape, dtype="f4"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def window(x, origin, shape, fill=0):
    """The block of a matrix that starts at the origin."""
    rows, columns = (start + np.arange(size) for start, size in zip(origin, shape, strict=True))
    inside = ((rows >= 0) & (rows < len(x)))[:, None] & (columns >= 0) & (columns < x.shape[1])
    return np.where(inside, x[np.ix_(rows.clip(0, len(x) - 1), columns.clip(0, x.shape[1] - 1))], fill)


def pasted(x, block, origin):
    """A copy of the matrix with the block stored at the origin."""
    back = tuple(-start for start in origin)
    return np.where(window(np.ones_like(block), back, x.shape), window(block, back, x.shape), x)


def stores(cases, position, element="f32"):
    return "\n".join(f"out.store(({text}) as {element}, ({at}, {position}));" for at, text in enumerate(cases))


def assert_cases(out, cases, rtol=0.0):
    """Each result lies in the corner of its matrix, and the rest is still -99."""
    for found, (text, expected) in zip(out, cases.items(), strict=True):
        expected = pasted(np.full(found.shape, -99.0), np.atleast_2d(expected).astype("f8"), (0, 0))
        assert_allclose(found, expected, rtol=rtol, atol=rtol, err_msg=text)


def test_elementwise_floats_broadcast_over_ragged_blocks(build):
    x, row, column = small(23, 37), small(37), small(23, seed=1)
    r, c, (i, j) = row[None], column[:, None], np.indices(x.shape)
    cases = {
        "x + r * c - 2.0": x + r * c - 2,
        "s / (abs(x) + 1.0)": 3 / (abs(x) + 1),
        "-x % 3.0": np.fmod(-x, 3),
        "r - c": r - c,
        "select(x > r, c, s)": np.where(x > r, c, 3),
        "select(s > 0.0, r, c)": np.broadcast_to(r, x.shape),
        "select((x <= c) & !(r == 0.0) | (x != x), 1, 2)": np.where((x <= c) & (r != 0), 1, 2),
        "fma(x, r, c).clamp(-5.0, s)": (x * r + c).clip(-5, 3),
        "min(1.0, x).max(c)": np.maximum(np.minimum(1, x), c),
        "exp(x * 0.25) + tanh(r) * sqrt(abs(c))": np.exp(x / 4) + np.tanh(r) * np.sqrt(abs(c)),
        "(x * 0.5).round() + (x * 0.3).floor()": np.rint(x / 2) + np.floor(x * 0.3),
        "(x + 0.5).recip() + x.powi(2) + x.copysign(r - 0.5)": 1 / (x + 0.5) + x**2 + np.copysign(x, r - 0.5),
        "((x * 300.25) as f16) as f32": (x * 300.25).astype("f2"),
        "(x * 100.5) as i8": (x * 100.5).clip(-128, 127).astype("i1"),
        "bitcast::<f32>(bitcast::<u32>(x) ^ 0x80000000)": -x,
        "(top + iota::<7, 1>()) * 100 + left + iota::<1, 10>()": i * 100 + j,
        "iota::<7, 10>()": i % 7 * 10 + j % 10,
        "Block::<f32, 7, 10>::splat(c)": np.broadcast_to(c, x.shape),
        "Block::<_, 7, 10>::splat(x.rows() * 100 + x.columns())": np.full(x.shape, 710),
        "{ let mut y = x; y += r; y *= c; y -= 1.0; y /= 2.0; y - x }": ((x + r) * c - 1) / 2 - x,
        "{ let zeros: Block<f32, 7, 10>; zeros + r }": np.broadcast_to(r, x.shape),
    }
    out = np.full((len(cases), *x.shape), -99, "f4")
    build(f"""
        #[launch(over = matrix.shape(), block = (7, 10))]
        kernel fn k(matrix: &Tensor<f32>, row: &Array<f32>, column: &Tensor<f32>, s: f32, out: &mut Tensor<f32>) {{
            let (top, left) = POS;
            let (x, r, c) = (matrix.load::<7, 10>(POS), row.load::<1, 10>(left), column.load::<1, 7>(top).t());
            {stores(cases, "top, left")}
        }}""").k(x, row, column, 3.0, out)
    assert_cases(out, cases, rtol=1e-5)


def test_elementwise_integers(build):
    x, y = small(5, 33, dtype="i4") * 37, small(5, 1, dtype="i4")
    divisor, bits = np.where(y == 0, 1, y), np.vectorize(int.bit_count)
    cases = {
        "x / y": np.trunc(x / divisor),
        "x % y": np.fmod(x, divisor),
        "(x << abs(y) as u8) ^ (x >> 2) | 1": (x << abs(y)) ^ (x >> 2) | 1,
        "1 << iota::<5, 33>() % 7": 1 << np.arange(165).reshape(5, 33) % 7,
        "(x as u8 * 3) as i8": (x * 3).astype("i1"),
        "!x & y": ~x & y,
        "x.count_ones()": bits(x.astype("u4").astype(object)),
        "div_floor(x, 5) + x.pow(2) + x.signum() + x.rem_euclid(7)": x // 5 + x**2 + np.sign(x) + x % 7,
        "{ let mut z = x; z <<= 1; z |= y; z }": x << 1 | y,
        "(y..40).contains(&x)": (y <= x) & (x < 40),
        "iota::<{ x.rows() }, 1>()": np.c_[:5],
        "(x as i8).row_sum()": x.sum(1, keepdims=True).astype("i1"),
        "(x > 0) as u32 + (y < 0) as u32": (x > 0) * 1 + (y < 0),
    }
    out = np.full((len(cases), *x.shape), -99, "i4")
    build(f"""
        #[launch(over = 1, block = 1)]
        kernel fn k(a: &Tensor<i32>, b: &Tensor<i32>, out: &mut Tensor<i32>) {{
            let (x, y) = (a.load::<5, 33>((0, 0)), b.load::<5, 1>((0, 0)));
            {stores(cases, "0, 0", "i32")}
        }}""").k(x, y, out)
    assert_cases(out, cases)


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (37, 5)])
@pytest.mark.in_turn
def test_reductions(build, shape):
    x = small(*shape)
    holes = np.where(small(*shape, seed=1) > 2, np.nan, x)
    holes[-1] = holes[:, 0] = np.nan

    def first(extreme, axis):
        return (holes == extreme.reduce(holes, axis, keepdims=True)).argmax(axis, keepdims=True)

    cases = {}
    for prefix, axis in ("row_", 1), ("column_", 0), ("", None):
        kinds = {
            "x.{}sum()": x.sum(axis, keepdims=True),
            "(x as f16 * 500.0 + 4.0).{}sum()": (x * 500 + 4).sum(axis, keepdims=True),
            "holes.{}max()": np.fmax.reduce(holes, axis, keepdims=True),
            "(holes + 9.0).{}min()": np.fmin.reduce(holes + 9, axis, keepdims=True),
            "(x as i32 - 9).{}max()": (x - 9).max(axis, keepdims=True),
            "holes.{}argmax()": first(np.fmax, axis),
            "holes.{}argmin()": first(np.fmin, axis),
            "(x > -4.0).{}all()": (x > -4).all(axis, keepdims=True),
            "(x > 3.0).{}any()": (x > 3).any(axis, keepdims=True),
        }
        form = "{}" if prefix else "Block::<_, 1, 1>::splat({})"
        cases |= {form.format(text.format(prefix)): expected for text, expected in kinds.items()}
    cases["x.row_cumsum()"] = x.cumsum(1)
    cases["(x as bf16 * 32.0 + 101.0).column_cumsum()"] = (x * 32 + 101).cumsum(0)
    cases["x - x.row_max() + x.column_sum() * x.min()"] = x - x.max(1, keepdims=True) + x.sum(0) * x.min()
    out = np.full((len(cases), *shape), -99, "f4")
    build(f"""
        #[launch(over = 1, block = 1)]
        kernel fn k(a: &Tensor<f32>, b: &Tensor<f32>, out: &mut Tensor<f32>, comptime r: usize, comptime c: usize) {{
            let (x, holes) = (a.load::<r, c>((0, 0)), b.load::<r, c>((0, 0)));
            {stores(cases, "0, 0")}
        }}""").k(x, holes.astype("f4"), out, *shape)
    assert_cases(out, cases)


PRODUCTS = """
    #[launch(over = 1, block = 1, cube_dim = 64, stages = 2)]
    kernel fn k<T: Scalar, S: Scalar>(x: &Tensor<T>, y: &Tensor<T>, out: &mut Tensor<S>) {
        let (a, b) = (x.load::<19, 35>((0, 0)), y.load::<35, 9>((0, 0)));
        let sums = a @ b;
        out.store(sums, (0, 0, 0));
        out.store(b.t() @ a.t(), (1, 0, 0));
        out.store(sums + a @ b * 2 - sums.row_max(), (2, 0, 0));
        out.store(sums.t() @ sums, (3, 0, 0));
        out.store(x.load::<1, 35>((2, 0)) @ y.load::<35, 1>((0, 3)), (4, 0, 0));
        out.store(x.load::<19, 1>((0, 4)) @ y.load::<1, 9>((5, 0)), (5, 0, 0));
    }"""


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "f4", "f8", "i1"])
@pytest.mark.in_turn
def test_products(build, gpu, dtype):
    if dtype == "f8" and "f64" not in gpu.features:
        pytest.skip(f"{gpu} has no f64")
    x, y = small(19, 35, dtype=dtype), small(35, 9, dtype=dtype)
    out = np.full((6, 19, 19), -99, {"i1": "i4", "f8": "f8"}.get(dtype, "f4"))
    build(PRODUCTS).k(x, y, out)
    a, b = x.astype("f8"), y.astype("f8")
    c = a @ b
    expected = c, c.T, 3 * c - c.max(1, keepdims=True), c.T @ c, c[2, 3], a[:, 4:5] @ b[5:6]
    assert_cases(out, dict(enumerate(expected)))


def test_only_a_request_allows_tf32(build):
    x, out = 1 + numbered(16, 16) / 2**20, np.zeros((2, 16, 16), "f4")
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Tensor<f32>) {
            let (a, identity) = (x.load::<16, 16>((0, 0)), (iota::<16, 1>() == iota::<1, 16>()) as f32);
            out.store(a @ identity, (0, 0, 0));
            out.store(a.matmul_tf32(identity), (1, 0, 0));
        }""").k(x, out)
    assert_array_equal(out[0], x)
    assert_allclose(out[1], x, rtol=2**-10)


EDGES = """
    #[launch(over = 1, block = 1)]
    kernel fn k<I: Int>(x: &SOURCE, out: &mut Tensor<f32>, target: &mut SOURCE, top: I, left: I) {
        out.store(x.load::<5, 12>((top, left)), (0, 0, 0));
        let origin = (top, left);
        out.store(x.load_or::<5, 12>(origin, -7.0), (1, 0, 0));
        target.store(iota::<5, 12>() as f32, origin);
    }"""
ORIGINS = [(0, 0), (-2, -3), (7, 13), (3, 4), (-5, 0), (0, 20), (2**31 - 2, 0), (1, -(2**31))]


def assert_edges(kernel, x, wrapped=lambda array: array, origins=ORIGINS, dtype="i4", make=np.copy):
    for origin in origins:
        out, target = np.zeros((2, 5, 12), "f4"), make(x)
        kernel(wrapped(x), out, wrapped(target), *np.array(origin, dtype))
        near = tuple(min(max(start, -100), 100) for start in origin)
        assert_array_equal(out, [window(x, near, (5, 12)), window(x, near, (5, 12), -7)], str(origin))
        assert_array_equal(target, pasted(x, numbered(5, 12) - 1, near), str(origin))


def test_the_edges_of_tensors_with_any_strides(build):
    kernel = build(EDGES.replace("SOURCE", "Tensor<f32>")).k
    assert_edges(kernel, numbered(9, 20))
    assert_edges(kernel, numbered(20, 9).T)
    assert_edges(kernel, numbered(18, 41)[::-2, 1::2], make=lambda x: np.repeat(x, 3, 1)[:, 1::3])


def test_an_origin_never_wraps_around_into_range(build, gpu):
    kernel, x = build(EDGES.replace("SOURCE", "Tensor<f32>")).k, numbered(9, 20)
    assert_edges(kernel, x, origins=[(1, 2), (2**32 - 2, 0), (0, 2**32 - 1)], dtype="u4")
    assert_edges(kernel, x, origins=[(-2, -3), (127, 127)], dtype="i1")
    if "i64" in gpu.features:
        assert_edges(kernel, x, origins=[(-2, -3), (2**32, 0), (0, 1 - 2**32), (2**63 - 1, 0)], dtype="i8")


@pytest.mark.parametrize(
    "source, wrapped",
    [
        ("Tensor<Line<f32, 4>>", lambda x: x),
        ("View<f32, (usize, usize)>", lambda x: x),
        ("TensorMap<f32>", lambda x: cubec.tensor_map(x, (4, 4))),
        ("View<f32, (usize, usize)>", lambda x: cubec.view(x.ravel(), layout.plain(x.shape))),
        ("View<Line<f32, 4>, (i32, i32)>", lambda x: cubec.view(x.ravel(), layout.plain(x.shape))),
        ("impl VirtualTensor<f32>", lambda x: x),
    ],
)
@pytest.mark.in_turn
def test_the_edges_of_other_sources(build, source, wrapped):
    assert_edges(build(EDGES.replace("SOURCE", source)).k, numbered(9, 20), wrapped)


def test_layouts_and_virtual_tensors_made_in_the_kernel(build):
    x, out, target = numbered(6, 8), np.zeros((4, 5, 12), "f4"), np.zeros((6, 8), "f4")
    build("""
        struct Periodic;
        impl Layout for Periodic {
            type Coords = (i32, i32);
            type Source = (i32, i32);
            fn to_source(&self, pos: (i32, i32)) -> (i32, i32) { (mod_floor(pos.0, 6), mod_floor(pos.1, 8)) }
            fn shape(&self) -> (i32, i32) { (6, 8) }
            fn in_bounds(&self, pos: (i32, i32)) -> bool { true }
        }
        struct Squares;
        impl VirtualTensor<f32> for Squares {
            fn read(&self, index: usize) -> f32 { (index * index) as f32 }
            fn rank(&self) -> usize { 2 }
            fn shape(&self, axis: usize) -> usize { 4 + axis }
            fn stride(&self, axis: usize) -> usize { 1 + axis * 3 }
        }
        struct Doubling { items: &mut Array<f32> }
        impl VirtualTensor<f32> for Doubling {
            fn read(&self, index: usize) -> f32 { self.items[index] }
            fn write(&mut self, index: usize, value: f32) { self.items[index] = 2.0 * value; }
            fn rank(&self) -> usize { 2 }
            fn shape(&self, axis: usize) -> usize { 6 + 2 * axis }
            fn stride(&self, axis: usize) -> usize { 8 - 7 * axis }
        }
        const TABLE = [1.0, 2.0, 4.0, 8.0];
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Tensor<f32>, target: &mut Tensor<f32>) {
            out.store(x.view(Periodic).load::<5, 12>((POS - 2, -3)), (0, 0, 0));
            out.store(Squares.load_or::<5, 12>((-1, 1), 0.5), (1, 0, 0));
            out.store(x.buffer()[10..15].load_or::<1, 12>(-2, 9.0) + TABLE.load::<1, 5>(1).t(), (2, 0, 0));
            out.store(x.view(Periodic)[iota::<5, 1>() as i32 * -5, iota::<1, 12>()], (3, 0, 0));
            let mut doubling = Doubling { items: target.buffer() };
            doubling.store(x.load::<4, 4>((0, 0)), (3, -1));
        }""").k.using(debug=True)(x, out, target)
    assert_array_equal(out[0], x[np.ix_(np.arange(-2, 3) % 6, np.arange(-3, 9) % 8)])
    assert_array_equal(out[1], window((numbered(5, 4).T - 1) ** 2, (-1, 1), (5, 12), 0.5))
    assert_array_equal(out[2], window(x.reshape(1, -1)[:, 10:15], (0, -2), (1, 12), 9) + np.c_[[2, 4, 8, 0, 0]])
    assert_array_equal(out[3], x[np.ix_(np.arange(5) * -5 % 6, np.arange(12) % 8)])
    assert_array_equal(target, pasted(np.zeros((6, 8)), 2 * x[:4, :4], (3, -1)))


def test_tile_operands(build, gpu):
    a, b, c = small(2, 20, 24), small(24, 12), np.zeros((2, 20, 12), "f4")
    plan = tile.Launcher(tile.Space(b=2, m=20, n=12, k=24), [tile.cubes(b=1, m=16, n=16), tile.loop(k=16)], gpu)
    kernel = build("""
        use std::tile::Tile;
        #[launch(over = (2, 20), block = (1, 16))]
        kernel fn k(a: &Tile<f32>, b: &Tile<f32>, c: &mut Tile<f32>, shift: i32) {
            let (batch, top) = POS;
            c.store(a.load::<16, 32>((batch, top, 0)) @ b.load::<32, 16>((0, shift)), (batch, top, 0));
        }""").k
    left, out = plan.arg(a).axes("m", "k").batches("b").build(), plan.arg(c).axes("m", "n").batches("b").build()
    kernel(left, plan.arg(b).axes("k", "n").build(), out, -1)
    assert_array_equal(c, a @ window(b, (0, -1), b.shape))
    kernel(left, plan.arg(b).axes("k", "n").boundary("clamp").build(), out, -1)
    assert_array_equal(c, a @ b[:, np.arange(-1, 11).clip(0)])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "wrapped", [lambda array: array, lambda array: cubec.view(array, layout.permuted(array.shape, (0, 1, 2)))]
)
@pytest.mark.in_turn
def test_an_origin_has_the_dimensions_that_the_caller_gave(build, gpu, order, wrapped):
    x, out = gpu.tensor(numbered(1, 6, 10)), gpu.zeros((2, 6, 10), "f32")
    if order == "F":
        x, out = gpu.tensor(numbered(1, 10, 6)).transpose(0, 2, 1), gpu.zeros((2, 10, 6), "f32").transpose(0, 2, 1)
    plan = tile.Launcher(tile.Space(b=2, m=6, n=10), [tile.cubes(b=1, m=8, n=16)], gpu)
    kernel = build("""
        use std::tile::Tile;
        #[launch(over = 2, block = 1)]
        kernel fn k(x: &Tile<f32>, out: &mut Tile<f32>) { out.store(x.load::<4, 8>((POS, 1, 3)), (POS, 3, 1)); }""").k
    kernel(*(plan.arg(each).axes("m", "n").batches("b").in_stride_order().build() for each in (wrapped(x), out)))
    expected = pasted(np.zeros((6, 10)), window(x.numpy()[0], (1, 3), (4, 8)), (3, 1))
    assert_array_equal(out.numpy(), [expected, expected])


@pytest.mark.parametrize("columns", [1, 5, 64, 300])
def test_a_sum_of_negative_zeros_is_negative(build, columns):
    x, out = np.full((3, columns), -0.0, "f4"), np.ones((3, 3), "f4")
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Tensor<f32>, comptime n: usize = x.shape(1)) {
            let b = x.load::<3, n>((0, 0));
            out.store(b.row_sum(), (0, 0));
            out.store(b.t().column_sum().t(), (0, 1));
            out.store(Block::<f32, 3, 1>::splat(b.sum()), (0, 2));
        }""").k(x, out)
    assert np.signbit(out).all() and not out.any()


def test_a_packed_tile_operand(build, gpu):
    words, out = np.random.default_rng(0).integers(0, 2**32, (6, 2), "u4"), np.zeros((6, 16), "f4")
    plan = tile.Launcher(tile.Space(n=6, k=16), [tile.cubes(n=8, k=16)], gpu)
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(w: &std::tile::Tile<f32>, out: &mut Tensor<f32>) {
            out.store(w.load_or::<6, 16>((1, 3), 0.5), (0, 0));
        }""").k(plan.arg(words).axes("n", "k").packed("q4").build(), out)
    fields = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(6, 16)
    assert_array_equal(out, window((fields ^ 8) - 8, (1, 3), (6, 16), 0.5))


def test_gathers_scatters_and_atomics(build):
    table, ids = numbered(3, 11, 6), np.int32([4, -1, 10, 0, 11, 7, 2])
    out, moved, counts = np.full((3, 7, 6), -99, "f4"), numbered(11, 6), np.ones((3, 5), "i4")
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(
            table: &Tensor<f32>, ids: &Array<i32>, out: &mut Tensor<f32>, moved: &mut Tensor<f32>,
            counts: &mut Tensor<Atomic<i32>>,
        ) {
            let (rows, columns) = (ids.load::<1, 7>(0).t(), iota::<1, 6>());
            let picked = table[1, rows, 5 - columns];
            out.store(picked, (0, 0, 0));
            let position = (columns % 3, rows, 2u8);
            out.store(table[position] + table[2, 0, 0], (1, 0, 0));
            moved[rows, columns] = picked;
            moved[rows, 0] *= -2.0;
            moved[1, 2 * columns] = 0.5;
            counts[0, iota::<7, 6>() % 6] += 1;
            counts.add(Block::<i32, 3, 3>::splat(10), (1, 3));
            counts.store(iota::<1, 2>() as i32, (2, 0));
            out.store(counts.load_or::<3, 6>((0, 0), -1) as f32, (2, 0, 0));
        }""").k(table, ids, out, moved, counts)
    inside = (ids >= 0) & (ids < 11)
    rows, expected = ids[inside], numbered(11, 6)
    expected[rows] = table[1, rows, ::-1]
    expected[rows, 0] *= -2
    expected[1, ::2] = 0.5
    assert_array_equal(moved, expected)
    assert counts.tolist() == [[8] * 5, [1, 1, 1, 11, 11], [0, 1, 1, 11, 11]]
    chosen = table[:, ids.clip(0, 10)] * inside[:, None]
    cases = chosen[1, :, ::-1], chosen[np.arange(6) % 3, :, 2].T + table[2, 0, 0], window(counts, (0, 0), (3, 6), -1)
    assert_cases(out, dict(enumerate(cases)))


def test_a_scatter_through_a_layout(build):
    x = numbered(4, 6)
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &mut View<f32, (usize, usize)>) {
            x[iota::<7, 1>(), 2 * iota::<1, 3>()] -= iota::<7, 1>() as f32;
        }
    """).k(cubec.view(x, layout.permuted((4, 6), (1, 0))))
    assert_array_equal(x, numbered(4, 6) - np.arange(6) * np.c_[[1, 0, 1, 0]])


def test_mapped_functions(build):
    x, table = small(9, 21), numbered(5)

    def steps(n):
        return 0 if n <= 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    cases = {
        "map(steps, iota::<9, 21>() as u32)": np.vectorize(steps)(numbered(9, 21, dtype="i4") - 1),
        "map(blend, x, x.row_max(), 0.25)": x * 0.25 + x.max(1, keepdims=True) * 0.75,
        "map(blend, x.column_min(), x.row_sum(), table[1])": x.min(0) * 2 - x.sum(1, keepdims=True),
        "map(look_up, table, x as i32)": np.where(x < 0, -1, table[x.astype(int)]),
        "map(power, x, 1 + N)": x**3,
        "map(std::activation::relu, x) + map(abs, x) + map(f32::max, x, 1.0)": x.clip(0) + abs(x) + x.clip(1),
        "map(Line2::at, &Line2 { slope: table[2], offset: 1.0 }, x)": 3 * x + 1,
        "map(sorted_middle, x, x.column_max(), 0.0)": np.median(np.broadcast_arrays(x, x.max(0), 0), 0),
    }
    out = np.full((len(cases), *x.shape), -99, "f4")
    build(f"""
        const N = 2;
        fn steps(mut n: u32) -> u32 {{
            let mut count = 0;
            while n > 1 {{ n = if n % 2 == 0 {{ n / 2 }} else {{ 3 * n + 1 }}; count += 1; }}
            count
        }}
        fn blend<F: Float>(a: F, b: F, share: F) -> F {{ a * share + b * (1.0 - share) }}
        fn look_up(table: &Array<f32>, at: i32) -> f32 {{ if at < 0 {{ return -1.0; }} table[at] }}
        fn power(x: f32, comptime n: u32) -> f32 {{ comptime if n == 0 {{ 1.0 }} else {{ x * power(x, n - 1) }} }}
        fn sorted_middle(a: f32, b: f32, c: f32) -> f32 {{
            let mut items = [a, b, c];
            for i in [0, 1, 0] {{ if items[i] > items[i + 1] {{ items.swap(i, i + 1); }} }}
            items[1]
        }}
        struct Line2 {{ slope: f32, offset: f32 }}
        impl Line2 {{ fn at(&self, x: f32) -> f32 {{ self.slope * x + self.offset }} }}
        #[launch(over = 1, block = 1)]
        kernel fn k(a: &Tensor<f32>, table: &mut Array<f32>, out: &mut Tensor<f32>) {{
            let x = a.load::<9, 21>((0, 0));
            {stores(cases, "0, 0")}
        }}""").k(x, table, out)
    assert_cases(out, cases)


def test_blocks_in_functions_structs_arrays_and_enums(build):
    x = small(4, 6, 10)
    cases = {
        "moments.sum": x.sum((0, 2))[:, None],
        "moments.largest": x.max(0),
        "parts[pick] - parts[9 * pick]": x[2] * 2,
        "parts.iter().sum()": x.sum(0) + x[2],
        "centred(parts[1].t())": x[1].T[:6] - x[1].T[:6].max(1, keepdims=True),
        "halved(parts[0]).1": x[0] / 2,
        "found.unwrap_or(Block::splat(5.0))": x[3],
        "absent.unwrap_or(Block::splat(5.0))": np.full((6, 10), 5),
        "match (pick, found) { (0, _) => parts[0], (2, Some(block)) => -block, _ => absent.unwrap() }": -x[3],
        "if pick > 1 { parts[0] } else { parts[1] }": x[0],
        "Block::<_, 1, 1>::splat(((parts[0], 1) == (parts[0], 1)) as i32 + 2 * (found == absent) as i32)": 1,
        "parts[0].doubled().sum()": 2 * x[0] + 1,
    }
    out = np.full((len(cases), 6, 10), -99, "f4")
    build(f"""
        struct Moments<T, const R: usize, const C: usize> {{ sum: Block<T, R, 1>, largest: Block<T, R, C> }}
        impl<T: Float, const R: usize, const C: usize> Moments<T, R, C> {{
            fn take(&mut self, x: &Block<T, R, C>) {{ self.sum += x.row_sum(); self.largest = max(self.largest, x); }}
        }}
        fn centred<T, const R: usize, const C: usize>(x: Block<T, R, C>) -> Block<T, R, C> {{ x - x.row_max() }}
        fn halved<B>(x: B) -> (usize, B) {{ (x.rows(), x * 0.5) }}
        struct Doubled {{ block: Block<f32, 6, 10> }}
        impl Doubled {{ fn sum(self) -> Block<f32, 6, 10> {{ self.block + 1.0 }} }}
        trait Doubling {{ fn doubled(self) -> Doubled; }}
        impl Doubling for Block<f32, 6, 10> {{ fn doubled(self) -> Doubled {{ Doubled {{ block: self * 2.0 }} }} }}
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, pick: usize, out: &mut Tensor<f32>) {{
            let mut moments = Moments {{ sum: Block::<f32, 6, 1>::splat(0.0), largest: x.load::<6, 10>((0, 0, 0)) }};
            let parts: [Block<f32, 6, 10>; 4];
            let (mut found, mut absent): (Option<Block<f32, 6, 10>>, Option<Block<f32, 6, 10>>) = (None, None);
            for i in 0..x.shape(0) {{
                parts[i] = x.load::<6, 10>((i, 0, 0));
                moments.take(&parts[i]);
                if i > pick {{ found = Some(parts[i]); }}
                if i > 9 {{ absent = found; }}
            }}
            parts[pick] *= 2.0;
            {stores(cases, "0, 0")}
        }}""").k(x, 2, out)
    assert_cases(out, cases)


def test_a_users_own_names_win(build):
    out = np.zeros(4, "f4")
    build("""
        struct Block { size: f32 }
        fn iota() -> f32 { 2.0 }
        fn map(x: f32) -> f32 { x + 1.0 }
        trait Mine { fn load(&self, at: usize) -> f32 { 7.0 } fn sum(&self) -> f32 { 8.0 } }
        impl<T> Mine for T {}
        #[launch(over = 1, block = 1)]
        kernel fn k(out: &mut Array<f32>) {
            (out[0], out[1]) = (Block { size: iota() }.size, map(4.0));
            (out[2], out[3]) = (out.load(0), out.load_or::<1, 4>(0, 0.0).sum());
        }""").k(out)
    assert out.tolist() == [2, 5, 7, 8]


@pytest.mark.parametrize("rounds", [0, 1, 9])
def test_scalars_steer_loops_and_statements_keep_their_order(build, rounds):
    x, totals = abs(small(10, 45)) + 1, np.zeros(4, "f4")
    expected, expected_totals = x.copy(), totals.copy()
    build("""
        #[launch(over = x.shape(0), block = 3)]
        kernel fn k(x: &mut Tensor<f32>, rounds: &Array<i32>, totals: &mut Array<f32>) {
            let mut total = 0.0;
            for round in 0..rounds[0] {
                let block = x.load::<3, 45>((POS, 0));
                if block.sum() > 3000.0 { break; }
                if round == 1 { continue; }
                // Each column moves on by one, onto what was just read.
                x.store(block * 2.0, (POS, 1));
                total += x.load::<3, 2>((POS, 43)).sum();
            }
            if POS == 3 { return; }
            totals[POS / 3] = total;
        }""").k(x, np.int32([rounds]), totals)
    for at, block in enumerate(np.split(expected, [3, 6, 9])):
        for number in range(rounds):
            if block.sum() <= 3000 and number != 1:
                block[:, 1:] = block[:, :-1] * 2
                expected_totals[at] += block[:, 43:].sum() * (at != 1)
    assert_array_equal(x, expected)
    assert_array_equal(totals, expected_totals)


def test_operands_are_evaluated_once_and_in_order(build):
    x = numbered(6, 6)
    build("""
        fn next(count: &mut usize) -> usize { *count += 1; *count }
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &mut Tensor<f32>) {
            let mut n: usize = 0;
            let mut block = x.load_or::<1, 6>((next(&mut n), next(&mut n)), next(&mut n) as f32);
            x.store(block, ({ block += 100.0; n }, next(&mut n) - 4));
            x[next(&mut n), iota::<1, 2>() + n - 5] += next(&mut n) as f32;
            x[0, 0] = n as f32;
        }""").k(x)
    expected = numbered(6, 6)
    expected[3], expected[5, :2], expected[0, 0] = [9, 10, 11, 12, 3, 3], [37, 38], 6
    assert_array_equal(x, expected)


def test_each_block_of_a_shape_runs_once(build):
    kernel = build("""
        #[launch(over = counts.shape(), block = (2, 3, 5))]
        kernel fn k(counts: &mut Tensor<Atomic<u32>>) {
            let (first, top, left) = POS;
            let marks = Block::<u32, 3, 5>::splat((first * 100 + top + left) as u32);
            for i in first..first + 2 { counts.add(marks, (i, top, left)); }
        }""").k
    for shape in (3, 7, 11), (1, 1, 1), (2, 0, 4):
        counts, (i, j, k) = np.ones(shape, "u4"), np.indices(shape)
        kernel.using(cube_dim=32)(counts)
        assert_array_equal(counts, 1 + i // 2 * 200 + j // 3 * 3 + k // 5 * 5)


def test_origins_in_a_launch_with_wide_positions(build, gpu):
    if "i64" not in gpu.features:
        pytest.skip(f"{gpu} has no i64")
    x, out = numbered(8), np.zeros((3, 4, 4), "f4")
    build("""
        #[launch(over = count, block = 1 << 30)]
        kernel fn k(x: &Array<f32>, out: &mut Tensor<f32>, count: usize, back: i32) {
            let number = POS >> 30;
            out.store(x.load::<1, 4>(back), (number, 0, 0));
            out.store(x.load::<1, 4>(back as u64) + x.load::<1, 4>(back as u32), (number, 1, 0));
            out.store(x.load::<1, 4>(number - 1), (number, 2, 0));
            out.store(x.load::<1, 4>(POS * 2), (number, 3, 0));
        }""").k(x, out, 2**31 + 5, -2)
    for number, found in enumerate(out):
        assert found.tolist() == [[0, 0, 1, 2], [0] * 4, list(range(number, number + 4)), list(x[:4] * (number == 0))]


def test_a_block_of_the_largest_size(build):
    x, out = small(1, 200_001), np.zeros(2, "f4")
    x[0, 177_777] = 5
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Array<f32>) {
            let row = x.load::<1, 262144>((0, 0));
            (out[0], out[1]) = (row.sum(), row.argmax() as f32);
        }""").k(x, out)
    assert out.tolist() == [x.sum(), 177_777]
