"""A module's structs, enums and constants, and other plain values, as arguments."""

import numpy as np
import pytest

import cubec

MODULE = cubec.compile("struct Pair { a: f32, b: [i32; 2] } enum Side { Left, Right(u32) } type Word = u32;")
ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    "attempt, words",
    [
        (lambda: MODULE.Pair(1.0, ENDLESS), "field `b` nests too deeply"),
        (lambda: MODULE.Side(1), r"choose a variant, as in `Side\.Left`"),
        (lambda: MODULE.Side.Left(), "`Left` is a value already"),
        (lambda: MODULE.Word(1), "only names a type"),
    ],
)
def test_an_odd_call_raises_a_launch_error(attempt, words):
    with pytest.raises(cubec.LaunchError, match=words):
        attempt()


def test_a_variant_may_start_with_an_underscore():
    assert repr(cubec.compile("enum Side { Left, _Other(u32) }").Side._Other(1)) == "Side._Other(1)"


KERNELS = """
use std::quant::Format;
enum Side { Left, Right(u32) }
const SIDES: (Side, Option<Side>, Option<i32>) = (Side::Right(7), Some(Side::Left), None);
trait Valued { fn value(&self) -> u32; }
impl Valued for Side { fn value(&self) -> u32 { match *self { Side::Left => 1, Side::Right(n) => n } } }
impl Valued for Format { fn value(&self) -> u32 { match *self { Format::Q4 => 4, _ => 0 } } }

#[launch(units = 1)]
kernel fn valued(out: &mut Array<u32>, it: impl Valued) { out[0] = it.value(); }

#[launch(units = 1)]
kernel fn last<const N: usize>(out: &mut Array<u32>, items: [u32; N], comptime more: [u32; 2], comptime word: str) {
    out[0] = items[N - 1] + more[1] + if word == "ten" { 10 } else { 0 };
}
"""


def test_constants_that_hold_enums_are_as_a_caller_writes_them():
    k = cubec.compile(KERNELS)
    assert (k.Side.Right(7), k.Side.Left, None) == k.SIDES


def test_an_impl_parameter_takes_values_from_any_load_of_the_file():
    k, other, out = cubec.compile(KERNELS, "interp"), cubec.compile(KERNELS), np.zeros(1, "u4")
    for value, expected in (k.Side.Right(7), 7), (other.Side.Left, 1), (other.Format.Q4, 4):
        k.valued(out, value)
        assert out[0] == expected
    with pytest.raises(cubec.LaunchError, match="`it` must be `impl Valued`"):
        k.valued(out, 3)
    with pytest.raises(cubec.LaunchError, match="`Side` comes from a file that `valued`'s module does not use"):
        k.valued(out, MODULE.Side.Left)


def test_lengths_texts_and_numpy_arrays_are_compiled_in_by_value():
    k, out = cubec.compile(KERNELS, "interp"), np.zeros(1, "u4")
    more = np.array([0, 100], "u4")
    k.last(out, [1, 2, 3], more, "ten")
    assert out[0] == 113
    more[1] = 200
    k.last(out, [1, 2, 3], more, "ten")
    assert out[0] == 213
    k.last(out, np.array([1, 2], "u4"), more, "none")
    assert out[0] == 202
