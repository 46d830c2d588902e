"""What the checker and the interpreter say of a wrong block kernel."""

import numpy as np
import pytest

import cubec

# Each mistake is on line 3, and those of the functions on their own lines.
SOURCE = """kernel fn k(x: &mut Tensor<f32>, a: &Array<f32>, v: &mut View<f32, (usize, usize)>) {
let b = x.load::<4, 4>(POS);
BODY
}
fn poke(x: f32, t: &mut Tensor<f32>) -> f32 { let u = &mut *t; u[0, 0] = x; x }
fn count(x: f32, n: &mut u32) -> f32 { *n += 1; x }
fn sneak(x: f32, v: &View<f32, (usize, usize)>) -> f32 { let w = *v; w[0, 0] = x; x }
fn inner(x: f32) -> f32 { Block::<f32, 2, 2>::splat(x).sum() }
fn lane() -> usize { UNIT_POS }
fn outer(x: f32, t: &mut Tensor<f32>) -> f32 { poke(x, t) }
fn pair(x: f32) -> (f32, f32) { (x, x) }
"""
BLOCKS = "over = x.shape(), block = (4, 4)"


def refusal(body, launch=BLOCKS, source=SOURCE, kind=cubec.CompileError):
    with pytest.raises(kind) as caught:
        module = cubec.compile(f"#[launch({launch})] " + source.replace("BODY", body), device="interp")
        module.k(np.zeros((8, 4), "f4"), np.zeros(4, "f4"), np.zeros((8, 4), "f4"))
    return caught.value


@pytest.mark.parametrize(
    "body, words",
    [
        ("CUBE_DIM;", "cannot use `CUBE_DIM`: it is written for a whole cube"),
        ("shared s: [f32; 4];", "cannot use `shared`"),
        ("sync_cube();", "statements already take effect in order"),
        ("plane_sum(1.0);", "cannot use `plane_sum`"),
        ('native("x");', "cannot use `native`"),
        ("std::fault::most_polls();", "cannot use `most_polls`"),
        ("(b > 0.0) && true;", "join blocks with `&`"),
        ("while b > 0.0 {}", "`select`, or reduce it with `.any()` or `.all()`"),
        ("b + 1i32;", "write `1i32 as f32`"),
        ("b + Line::<f32, 4>::splat(1.0);", "a block combines with scalars and other blocks"),
        ("select(iota::<3, 1>() > 0, b, 0.0);", "the extents must be equal, or 1"),
        ("b @ (b as f16);", "write `(b as f16)`"),
        ("b.row_sum().t() @ b.column_sum();", "1 by 4 with one of 1 by 4"),
        ("b @ 2.0;", "multiply by a scalar with `*`"),
        ("(b as u8) @ (b as u8);", "takes blocks of floats, `i8` or `i32`, not `u8`"),
        ("(b as f16).matmul_tf32(b as f16);", "takes blocks of `f32`, not `f16`"),
        ("dot(b, b);", "write `a @ b`"),
        ("dot(iota::<4, 8>() as f32, iota::<8, 4>() as f32);", "write `a @ b`"),
        ("where(b > 0.0, b, 0.0);", "write `select(condition, a, b)`"),
        ("b as Block<f16, 4, 4>;", "as in `block as f16`"),
        ("x.load::<4, x.shape(1)>(POS);", "as in `comptime n: usize = x.shape(1)`"),
        ("x.load::<4, { x.shape(1) }>(POS);", "as in `comptime n: usize = x.shape(1)`"),
        ("x.load::<4, 4>([0, 0]);", "write `(row, column)`"),
        ("let n = x.shape(1); x.load::<4, n>(POS);", "as in `comptime n: usize = x.shape(1)`"),
        ("let at = [0, 0]; x.load::<4, 4>(at);", "write `(row, column)`"),
        ("Block::<f32, 4, { x.shape(1) }>::splat(0.0);", "as in `comptime n: usize = x.shape(1)`"),
        ("x.store(b.sum(), POS);", "as in `t[i, j] = x`"),
        ("let mut s = 0.0; s += b;", "made with `splat`"),
        ("b[0, 0];", "cannot be indexed"),
        ("(b > 0.0).sum();", "cast it with `as u32`"),
        ("b.rowsum();", "did you mean `row_sum`?"),
        ("b.sum(1);", "write `.row_sum()` or `.column_sum()`"),
        ("b.shape();", "`.rows()` and `.columns()`"),
        ("b.map(abs);", "write `map(f, block)`"),
        ("Block::<f32, 4, 4>::zeros();", "::splat(x)`"),
        ('print("{}", b);', "print a reduction"),
        ("bitcast::<u16>(b);", "which has another size"),
        ("const C = iota::<2, 2>();", "a constant cannot hold a block"),
        ("iota::<0, 2>();", "at least one row and one column"),
        ("iota::<1024, 1>() + iota::<1, 257>();", "more than 262,144 values"),
        ("iota::<1024, 1>() as f32 @ iota::<1, 257>() as f32;", "more than 262,144 values"),
        ("Block::splat(1.0);", "cannot infer this block's shape"),
        ("Block::<f32, 4, 1>::splat(b);", "does not broadcast to 4 by 1"),
        ("let z: Block<(f32, f32), 4, 4>;", "a block holds scalars"),
        ("let mut c = b.row_sum(); c += b;", "cannot store `Block<f32, 4, 4>` in `Block<f32, 4, 1>`"),
        ("x[0, 0] += b;", "cannot store `Block<f32, 4, 4>` in `f32`"),
        ("x.load(POS);", "write `load::<rows, columns>`"),
        ("x.load::<4, 4>(0);", "`x` has rank 2, but the origin has 1 coordinate"),
        ("x.load::<4, 4>((0.5, 0));", "expected an integer"),
        ("a.load::<4, 1>(0);", "`.t()` turns a row into a column"),
        ("a.store(b.column_sum(), 0);", "cannot write through `&Array<f32>`"),
        ("v.read_only().store(b, POS);", "read-only"),
        ("x.store(b as f16, POS);", "as f32`"),
        ("x.store(POS, b);", "write `.store(block, origin)`"),
        ("x.add(b, POS);", "`add` is for atomics"),
        ("let mut items = [0.0; 4]; items.store(b.column_sum(), 0);", "local array"),
        ("x[b, 0];", "write `b as i32`"),
        ("x[iota::<2, 2>(), 0] = b;", "does not broadcast to 2 by 2"),
        ("let r = &mut x[iota::<2, 2>(), 0];", "gathered elements are a copy"),
        ("map(pair, b);", "`pair` gives `(f32, f32)`"),
        ("map(b);", "`map` takes a function's name"),
    ],
)
def test_a_mistake_in_the_body(body, words):
    error = refusal(body)
    assert error.line == 3 and words in f"{error.message} {error.help}"


@pytest.mark.parametrize(
    "body, line, words",
    [
        ("map(outer, b, x);", 5, "cannot write a buffer"),
        ("let mut n: u32 = 0; map(count, b, &mut n);", 6, "change a variable of its caller"),
        ("map(sneak, b, v);", 7, "cannot write a buffer"),
        ("map(inner, b);", 8, "cannot hold a block"),
        ("lane();", 9, "cannot use `UNIT_POS`"),
    ],
)
def test_a_mistake_in_a_function_names_the_call(body, line, words):
    error = refusal(body)
    assert error.line == line and words in error.message and error.notes[-1][1].line == 3


@pytest.mark.parametrize(
    "body", ["x.load::<4, 4>(POS);", "iota::<1, 1>();", "let z: Block<f32, 1, 1>;", "None::<Block<f32, 1, 1>>;"]
)
def test_a_unit_kernel_holds_no_block(body):
    error = refusal(body, "over = x.shape()", SOURCE.replace("let b = x.load::<4, 4>(POS);", ""))
    assert error.line == 3 and "only the body of a block kernel" in error.message


@pytest.mark.parametrize(
    "launch, words",
    [
        ("over = x.shape(), block = 4", "`over` has rank 2, but `block` has 1 size"),
        ("over = x.shape(), block = (4, 0)", "each size of `block` is from 1"),
        ("over = x.shape(), block = (4, x.shape(1))", "not known at compile time"),
        ("units = 4, block = 4", "a block kernel has `over = shape, block = sizes`"),
        ("over = x.shape(), stages = 2", "a block kernel has `over = shape, block = sizes`"),
        (f"{BLOCKS}, stages = -1i32", "a hint cannot be negative"),
        ("over = (iota::<1, 4>().sum(), 1), block = (1, 1)", "only the body of a block kernel"),
    ],
)
def test_a_mistake_in_the_launch(launch, words):
    error = refusal("", launch)
    assert error.line == 1 and words in f"{error.message} {error.help}"


@pytest.mark.parametrize("type_", ["Block<f32, 2, 2>", "&Array<Block<f32, 2, 2>>", "(u32, [Block<f32, 2, 2>; 2])"])
def test_a_kernel_takes_no_block(type_):
    assert refusal("", source=f"kernel fn k(x: {type_}) {{}}").message == "a block cannot be passed to a kernel"


@pytest.mark.parametrize(
    "body", ["x.store(b, (POS.0 + 1, 0));", "v.slice((0, 0), (1, 1)).store(b, (0, 0));", "x[0, 0] = b.sum();"]
)
def test_the_interpreter_finds_a_race_between_blocks(body):
    error = refusal(body, kind=cubec.KernelError)
    assert "the block at (4, 0)" in error.message and "the block at (0, 0)" in error.message
    assert "nothing orders two blocks" in error.help


def test_a_fault_names_its_block(build):
    kernel = build("""
        #[launch(over = x.shape(), block = (4, 4))]
        kernel fn k(x: &mut Tensor<f32>, column: usize) {
            assert((x.load::<4, 4>(POS) == 0.0).all(), "not zero");
            if POS == (0, 4) { x[0, column] = 0.0; }
        }""").k.using(debug=True)
    x = np.zeros((8, 7), "f4")
    with pytest.raises(cubec.KernelError, match="of length 7, in block 1"):
        kernel(x, 7)
    x[4, 0] = 1
    with pytest.raises(cubec.KernelError, match="failed in block 2: not zero"):
        kernel(x, 4)
