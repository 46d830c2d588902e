"""Files and imports, and the parts of the language that need a kernel's own arguments or attributes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec

FILES = {
    "maths/shapes": """
        use super::units::SCALE;
        pub trait Area { fn area(&self) -> i32; }
        pub struct Square(pub i32);
        impl Area for Square { fn area(&self) -> i32 { secret(self.0) * self.0 * SCALE } }
        impl Square { pub fn unit() -> Self { Square(1) } fn hidden(&self) -> i32 { 0 } }
        pub enum Side { Left, Right }
        fn secret(n: i32) -> i32 { n }
    """,
    "units": "pub const SCALE: i32 = 10; pub(crate) fn secret(n: i32) -> i32 { -n }",
    "everything": "pub use maths::shapes::*; use units::SCALE;",
    "ping": "use pong::pong; pub const ONE: i32 = 1; pub fn ping() -> i32 { pong() + 1 }",
    "pong": "use ping::ONE; pub fn pong() -> i32 { ONE }",
}
CURSOR = "struct Cursor { items: &mut [i32] } fn clear(items: &mut [i32]) { items[0] = 0; }"


@pytest.fixture
def evaluate(tmp_path):
    def run(imports, expression):
        kernel = f"{imports}\n#[launch(units = 1)] kernel fn main(out: &mut Array<i32>) {{ out[0] = {expression}; }}"
        for name, text in (FILES | {"main": kernel}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.cube").write_text(text, encoding="utf-8")
        out = np.zeros(1, "i4")
        cubec.load(tmp_path / "main.cube", device="interp").main(out)
        return out[0]

    return run


@pytest.mark.parametrize(
    "imports, expression, expected",
    [
        ("use maths::shapes::{Area, Square};", "Square(3).area()", 90),
        ("use maths::shapes::Square as Block;", "Block::unit().area()", 10),
        ("use maths::shapes;", "shapes::Square(2).area() + shapes::Side::Right as i32", 41),
        ("use maths::shapes::{self, Side::Right};", "shapes::Square(Right as i32).0", 1),
        ("use everything::Square; use crate::units::secret;", "secret(Square(2).area())", -40),
        ("use units::*; const SCALE: i32 = 2;", "secret(SCALE)", -2),
        ("mod units;", "units::SCALE", 10),
        ("use ping::ping;", "ping()", 2),
        ("", "{ use units::SCALE; SCALE }", 10),
        ("", "std::coordinates::volume((2, 3)) as i32", 6),
    ],
)
def test_imports(evaluate, imports, expression, expected):
    assert evaluate(imports, expression) == expected


@pytest.mark.parametrize(
    "imports, expression, message",
    [
        ("use maths::shapes::secret;", "0", "`secret` is private to"),
        ("use maths::shapes::*;", "secret(1)", "cannot find `secret`"),
        ("use maths::shapes::Square;", "Square(1).hidden()", "`hidden` is private to"),
        ("use everything::SCALE;", "0", "exports no `SCALE`"),
        ("use maths::shapes::Sqare;", "0", "did you mean `Square`"),
        ("use maths::shape::Square;", "0", "did you mean `shapes`"),
        ("use std::f32::consts::PI;", "0", "f32::PI"),
        ("struct Outer;", "{ impl Outer {} 0 }", "defined beside it"),
        (
            "trait H { type I; } impl H for u8 { type I = f32; } fn f<T: H>(x: T) where T::I: Int {}",
            "{ f(1u8); 0 }",
            "`T::I`",
        ),
        ("trait A {}", "{ struct Inner; impl A for Inner { fn extra() {} } 0 }", "declares no such `extra`"),
        ("struct Point; fn f(p: Point) {}", "{ struct Point; f(Point); 0 }", "the file that defines them"),
        ("", "i32::from(1u8)", "convert with `as`"),
        (f"{CURSOR} fn f(c: &Cursor) {{ c.items[0] = 1; }}", "{ f(&Cursor { items: out }); 0 }", "through `&Cursor`"),
        (f"{CURSOR} fn f(c: &Cursor) {{ clear(c.items); }}", "{ f(&Cursor { items: out }); 0 }", "through `&Cursor`"),
        ("", "Some(1)?", "needs a function whose result is an `Option`"),
        ("", "'a: { continue 'a; }", "cannot be continued"),
        ("", "{ let (mut a, mut b) = (1, 2); (a, b) = (1, 2, 3); a }", r"expected `\(_, _\)`"),
        ("", "match (1, 2) { (a, 0) | (0, b) => 0, _ => 1 }", "the same names"),
    ],
)
def test_refusals(evaluate, imports, expression, message):
    with pytest.raises(cubec.CompileError, match=message) as raised:
        evaluate(imports, expression)
    assert raised.value.file.endswith("main.cube")


def interpreted(source):
    return cubec.compile(source, device="interp").main


def test_a_tensors_extents_and_strides_count_elements():
    main = interpreted("""
        #[launch(units = 1)]
        kernel fn main(t: &Tensor<i32>, axis: i32, out: &mut Array<i32>) {
            const RANK = t.rank();
            let (rows, cols) = t.shape();
            let span = t.buffer().len();
            let facts = [RANK, rows, cols, t.shape(-1), t.shape(axis), t.stride(0), t.stride(-1), t.len(), span];
            for (i, fact) in facts.into_iter().enumerate() { out[i] = fact as i32; }
            out[9] = t[1, 2] * 100 + t[(2, 1)];
            out[10] = t[0, 4] + t[-1, 0] + t[3, 0];
        }
    """)
    out = np.full(11, -1, "i4")
    main(cubec.device("interp").tensor(np.arange(24, dtype="i4").reshape(3, 8))[:, ::2], -2, out)
    assert out.tolist() == [2, 3, 4, 4, 3, 8, 2, 12, 23, 1218, 0]


@pytest.mark.parametrize("line_size", [1, 2, 4])
def test_lines_and_elements(line_size):
    main = interpreted("""
        #[launch(over = (t.shape(0), t.lines()))]
        kernel fn main(t: &mut Tensor<Line<f32>>) {
            static_assert(t[0, 0].lanes() == LINE_SIZE);
            let (row, line) = POS;
            for lane in 0..LINE_SIZE { t[POS][lane] = (row * t.elements() + line * LINE_SIZE + lane) as f32; }
        }
    """)
    t = np.zeros((3, 8), "f4")
    main.using(line_size=line_size)(t)
    assert_array_equal(t, np.arange(24).reshape(3, 8))


def test_attributes_see_scalars_comptime_values_and_functions():
    main = interpreted("""
        fn tiles(n: usize, side: usize) -> usize { div_ceil(n, side) }
        #[launch(cubes = (tiles(width, side), 2), cube_dim = (side, 1))]
        #[require(width % 2 == 0, "it works on pairs")]
        #[require(out.len() >= 2 * width)]
        #[fast_math]
        kernel fn main(width: usize, out: &mut Array<u32>, comptime side: usize = 4) {
            static_assert(CUBE_DIM == side && CUBE_DIM_Y == 1);
            let (x, y) = (ABSOLUTE_POS_X, ABSOLUTE_POS_Y);
            if x < width { out[y * width + x] = (CUBE_POS * 10 + UNIT_POS) as u32; }
        }
    """)
    out = np.zeros(12, "u4")
    main(6, out)
    assert out.tolist() == [0, 1, 2, 3, 10, 11, 20, 21, 22, 23, 30, 31]
    with pytest.raises(cubec.LaunchError, match=r"(?s)(?=.*it works on pairs)(?=.*width % 2 == 0)(?=.*\b5\b)"):
        main(5, out)


def test_each_call_site_has_shared_memory_of_its_own():
    main = interpreted("""
        fn kept(value: i32) -> &[i32] { shared cell: [[i32; 2]; 1]; cell[0][UNIT_POS] = value; sync_cube(); &cell[0] }
        #[launch(cubes = 1, cube_dim = 2)]
        kernel fn main(out: &mut Array<i32>) {
            let (first, second) = (kept(UNIT_POS as i32 + 1), kept(UNIT_POS as i32 + 5));
            out[UNIT_POS] = first[1 - UNIT_POS] * 10 + second[1 - UNIT_POS];
        }
    """)
    out = np.zeros(2, "i4")
    main(out)
    assert out.tolist() == [26, 15]


def test_unwrapping_none_fails_only_when_debugging():
    main = interpreted(
        "#[launch(units = 1)] kernel fn main(x: Option<i32>, out: &mut Array<i32>) { out[0] = x.unwrap(); }"
    )
    out = np.ones(1, "i4")
    main(None, out)
    assert out[0] == 0
    with pytest.raises(cubec.KernelError, match="`unwrap` was called on `None`"):
        main.using(debug=True)(None, out)


INTEGER_METHODS = {
    "a.pow(b as u8 as u32)": lambda a, b: pow(a, b % 256, 256),
    "a.rem_euclid(b)": lambda a, b: a % abs(b) if b else 0,
    "a.div_euclid(b)": lambda a, b: (a - a % abs(b)) // b if b else a,
    "a.abs_diff(b)": lambda a, b: abs(a - b),
    "a.signum()": lambda a, b: (a > 0) - (a < 0),
    "a.next_multiple_of(b)": lambda a, b: -(-a // b) * b if b else a,
    "a.is_power_of_two()": lambda a, b: a > 0 and a.bit_count() == 1,
    "a.ilog2()": lambda a, b: max(a, 1).bit_length() - 1,
    "min(a, 64).next_power_of_two()": lambda a, b: 1 << (max(min(a, 64), 1) - 1).bit_length(),
    "a.rotate_left(b as u32)": lambda a, b: (a % 256 * 257) << b % 8 >> 8,
    "a.rotate_right(b as u32)": lambda a, b: (a % 256 * 257) >> b % 8,
}


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_rusts_integer_methods_on_every_pair_of_bytes(dtype):
    results = " ".join(f"out[{row}, i] = {call} as T;" for row, call in enumerate(INTEGER_METHODS))
    main = interpreted(f"""
        #[launch(units = x.len())]
        kernel fn main<T: Int>(x: &Array<T>, y: &Array<T>, out: &mut Tensor<T>) {{
            let i = ABSOLUTE_POS;
            let (a, b) = (x[i], y[i]);
            {results}
        }}
    """)
    x, y = (each.ravel().astype(dtype) for each in np.indices((256, 256)))
    out = np.zeros((len(INTEGER_METHODS), x.size), dtype)
    main(x, y, out)
    for row, (call, model) in zip(out, INTEGER_METHODS.items(), strict=True):
        assert_array_equal(row, np.array(list(map(model, x.tolist(), y.tolist()))).astype(dtype), call)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_rusts_float_methods_at_the_edges(dtype):
    main = interpreted("""
        #[launch(units = x.len())]
        kernel fn main<F: Float>(x: &Array<F>, out: &mut Tensor<F>) {
            let (i, a) = (ABSOLUTE_POS, x[ABSOLUTE_POS]);
            let (finite, negative) = (a.is_finite() as F, a.is_sign_negative() as F);
            let all = [a.signum(), F::copysign(3.0, a), finite, negative, a.powi(-3), a.powi(0)];
            for row in 0..6 { out[row, i] = all[row]; }
        }
    """)
    x, out = np.array([0.0, -0.0, -2, 0.5, np.inf, -np.inf, np.nan], dtype), np.zeros((6, 7), dtype)
    main(x, out)
    signs = np.where(np.isnan(x), x, np.copysign(1, x))
    with np.errstate(divide="ignore"):
        assert_array_equal(out, [signs, np.copysign(3, x), np.isfinite(x), np.signbit(x), x**-3, x**0])
