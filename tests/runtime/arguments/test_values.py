"""The constructors of a module's structs and enums."""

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
