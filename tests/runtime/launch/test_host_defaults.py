"""Comptime defaults that read the arguments of a launch."""

import numpy as np
import pytest
from support.replays import REPLAYING, python_calls

import cubec
from cubec.runtime.arguments.signature import Signature

SOURCE = """
    #[launch(units = width)]
    #[require(width <= 64, "a row must fit")]
    kernel fn sizes<F: Float>(
        x: &Tensor<F>, out: &mut Array<u32>, comptime extra: usize = 0,
        comptime width: usize = (x.shape(1) + extra).next_power_of_two(), comptime half: usize = width / 2,
    ) {
        let held = [1u32; width];
        out[ABSOLUTE_POS] = (held.len() * 100 + half) as u32;
    }
    #[launch(units = 1)]
    kernel fn typed(weights: [u32; n], out: &mut Array<u32>, comptime n: usize = out.len()) {
        comptime for i in 0..n { out[i] = weights[i]; }
    }
    #[launch(units = 1)]
    kernel fn lines(x: &Array<Line<f32>>, out: &mut Array<u32>, comptime n: usize = x.lines()) {
        (out[0], out[1]) = (n as u32, LINE_SIZE as u32);
    }
    enum Kind { Small, Large(u32) }
    #[launch(units = 1)]
    kernel fn kinds(
        bias: Option<&Array<f32>>, v: &View<f32, (usize, usize)>, count: u32, out: &mut Array<u32>,
        comptime kind: Kind = if count > 9 { Kind::Large(count / 10) } else { Kind::Small },
        comptime facts: (bool, [usize; 2]) = (bias.is_some(), [v.shape().1, v.shape().0]),
    ) {
        out[0] = comptime match kind { Kind::Small => 99, Kind::Large(tens) => tens };
        (out[1], out[2], out[3]) = (facts.0 as u32, facts.1[0] as u32, facts.1[1] as u32);
    }
"""


@pytest.fixture(scope="module")
def k():
    return cubec.compile(SOURCE)


def test_each_launch_has_its_own_value(k, gpu):
    for columns, named, width in (5, {}, 8), (8, {}, 8), (1, {}, 1), (7, {"extra": 2}, 16), (5, {"width": 1}, 1):
        out = gpu.zeros(20, "u32")
        k.sizes(gpu.zeros((2, columns), "f32"), out, **named)
        assert out.numpy().tolist() == [width * 100 + width // 2] * width + [0] * (20 - width)
    with pytest.raises(cubec.LaunchError, match="width = 128"):
        k.sizes(gpu.zeros((2, 65), "f32"), out)
    assert "width = 32" in k.sizes.emit("cuda", np.zeros((1, 17), "f4"), np.zeros(1, "u4"))


@pytest.mark.parametrize("device", REPLAYING, indirect=True)
def test_a_new_shape_with_the_same_value_is_not_traced_again(k, gpu, monkeypatch):
    out, tensors = gpu.zeros(64, "u32"), [gpu.zeros((3, columns), "f32") for columns in (33, 37, 41)]
    k.sizes(tensors[0], out)
    k.sizes(tensors[1], out)
    assert python_calls(k.sizes, tensors[1], out) <= 15
    monkeypatch.setattr(Signature, "match", None)
    k.sizes(tensors[2], out)
    assert (out.numpy() == 6432).all()


def test_types_lines_and_other_kinds_of_value():
    k, out = cubec.compile(SOURCE, device="interp"), np.zeros(4, "u4")
    k.typed([5, 6, 7, 8], out)
    assert out.tolist() == [5, 6, 7, 8]
    for named in {}, {"n": 4}:
        with pytest.raises(cubec.LaunchError, match=r"`weights` must be `\[u32; 4\]`"):
            k.typed([5, 6, 7], out, **named)
    for length, lanes in (24, 4), (6, 2), (5, 1):
        k.lines(np.zeros(length, "f4"), out)
        assert out[:2].tolist() == [length // lanes, lanes]
    x = np.zeros((3, 5), "f4")
    k.kinds(None, x, 4, out)
    assert out.tolist() == [99, 0, 5, 3]
    k.kinds(x[0], cubec.view(x, cubec.layout.slice((0, 1), (2, 4))), 47, out)
    assert out.tolist() == [4, 1, 4, 2]


def test_strides_and_buffers():
    source = """#[launch(units = 1)]
        kernel fn k(
            x: &Tensor<f32>, y: &Tensor<f32>, o: &mut Array<u32>,
            comptime n: (usize, usize) = (x.stride(0) * y.shape(0), x.buffer().len()),
        ) { (o[0], o[1]) = (n.0 as u32, n.1 as u32); }"""
    kernel, x, out = cubec.compile(source).k, cubec.device("interp").zeros((3, 5), "f32"), np.zeros(2, "u4")
    mirrored = cubec.Tensor(x.region.arranged((3, 5), (-5, 1), 10))
    kernel(x, mirrored, out)
    assert out.tolist() == [15, 15]
    with pytest.raises(cubec.Error, match="negative stride"):
        kernel(mirrored, x, out)


def test_a_logarithm_in_a_launch_attribute():
    source = """#[launch(units = o.len().next_power_of_two() / 4)]
        kernel fn k(o: &mut Array<u32>) { o[ABSOLUTE_POS] = 1; }"""
    cubec.compile(source, device="interp").k(out := np.zeros(20, "u4"))
    assert out.sum() == 8


@pytest.mark.parametrize(
    "parameters, words",
    [
        ("comptime n: u32 = x[0]", "a default cannot use this"),
        ("comptime n: usize = iota::<1, 4>().sum() + x.len()", "only the body of a block kernel"),
        ("comptime n: u32 = x.len()", "expected `u32`, found `usize`"),
        ("comptime n: usize = x.len() + m, comptime m: usize = 1", "the comptime parameters before it"),
        ('comptime n: str = if x.len() > 1 { "a" } else { "b" }', "str"),
    ],
)
def test_mistakes(parameters, words):
    source = f"#[launch(units = 1)]\nkernel fn k(x: &Array<u32>,\n{parameters}) {{}}"
    with pytest.raises(cubec.CompileError) as caught:
        cubec.compile(source, device="interp").k(np.zeros(2, "u4"))
    assert caught.value.line == 3 and words in str(caught.value)
