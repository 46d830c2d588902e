"""A wrong argument to `std` is an error at the user's own line, which names the bound."""

import numpy as np
import pytest

import cubec

KERNEL = """\
struct Pair {{ a: f32, b: f32 }}
#[launch(cubes = 1, cube_dim = 32)]
kernel fn k(x: &mut Array<f32>) {{
    {}
}}
"""


def launch(source):
    cubec.compile(source, device="interp").k(x := np.zeros(2, "f4"))
    return x


@pytest.mark.parametrize(
    "statement, message",
    [
        ("std::activation::gelu::<f32, _>(1u32);", "`V::Number` of `gelu` must be `Float`, and `u32` is not"),
        ("std::scan::plane_scan((1.0, 2.0));", "`V` of `plane_scan` must be `Item`, and `(f32, f32)` is not"),
        (
            "std::reduce::cube_reduce(std::reduce::Sum, Pair { a: 1.0, b: 2.0 });",
            "`V` of `cube_reduce` must be `Value`, and `Pair` is not",
        ),
        ("std::ledger::ledger_len::<bool>(1, 1);", "`A` of `ledger_len` must be `Numeric`, and `bool` is not"),
        ("std::mma::Lhs::<std::mma::Best<f32>>::load(x, (0, 0));", "must be `Indexed`, and `Array<f32>` is not"),
        ("let sums: std::mma::Accumulator<std::mma::Best<u8>>;", "`T` of `Best` must be `Multiplied`, and `u8` is not"),
        ("std::layout::Plain { shape: 2.5 };", "`C` of `Plain` must be `Coordinates`, and `f32` is not"),
    ],
)
def test_a_wrong_argument_is_an_error_at_the_call(statement, message):
    with pytest.raises(cubec.CompileError) as raised:
        launch(KERNEL.format(statement))
    assert message in raised.value.message and raised.value.line == 4


def test_a_reference_stands_for_impl_trait_unless_the_trait_is_built_in():
    source = """
    trait Sum { fn sum(&self) -> f32; }
    impl Sum for Pair { fn sum(&self) -> f32 { self.a + self.b } }
    struct Holder { held: impl Sum }
    fn first(value: impl Float) {}
    """
    held = "let pair = Pair { a: 1.0, b: 2.0 }; if UNIT_POS == 0 { x[0] = Holder { held: &pair }.held.sum(); }"
    assert launch(source + KERNEL.format(held)).tolist() == [3, 0]
    for wrong in "Holder { held: &1.0f32 };", "first(&1.0f32);":
        with pytest.raises(cubec.CompileError, match=r"expected `impl \w+`, found `&f32`"):
            launch(source + KERNEL.format(wrong))
