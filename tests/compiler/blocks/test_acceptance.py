"""Whole block kernels. The first three are in tests/support/blocks.cube."""

import numpy as np
import pytest
from support.paths import ROOT

import cubec
import cubec.ops

KERNELS = (ROOT / "tests" / "support" / "blocks.cube").read_text(encoding="utf-8")


def rand(*shape, dtype="f4"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def small(*shape, dtype="f2"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("width", [1, 37, 5001])
def test_softmax(build, width):
    x, out = rand(3, width), np.zeros((3, width), "f4")
    build(KERNELS).softmax(x, out)
    np.testing.assert_allclose(out, softmax(x), rtol=1e-5)


@pytest.mark.parametrize("m, n, k", [(130, 300, 200), (1, 1, 1), (5, 7, 0)])
@pytest.mark.parametrize("order", "CF")
def test_matmul(build, m, n, k, order):
    a, b, c = small(m, k), np.asarray(small(k, n), order=order), np.ones((m, n), "f2")
    build(KERNELS).matmul(a, b, c)
    assert (c == a.astype("f4") @ b).all()


@pytest.mark.parametrize("sizes", [{}, {"m": 16, "n": 48}])
def test_attention(build, sizes):
    (q, k, v), out = rand(3, 2, 210, 64, dtype="f2"), np.zeros((2, 210, 64), "f2")
    build(KERNELS).attention(q, k, v, out, 0.125 * np.log2(np.e), **sizes)
    scores = np.where(np.tri(210, dtype=bool), q.astype("f8") @ k.swapaxes(1, 2) / 8, -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v, atol=4e-3)


def test_column_sums_by_atomics_and_a_mapped_function(build):
    x, out = small(100, 45, dtype="f4"), np.zeros(45, "f4")
    build("""
        fn leaky(x: f32, slope: f32) -> f32 { if x < 0.0 { x * slope } else { x } }
        #[launch(over = x.shape(), block = (24, 32))]
        kernel fn k(x: &Tensor<f32>, out: &mut Array<Atomic<f32>>) {
            out.add(map(leaky, x.load::<24, 32>(POS), 0.5).column_sum(), POS.1);
        }
    """).k(x, out)
    assert (out == np.where(x < 0, x / 2, x).sum(0)).all()


def test_gather(build):
    table, ids, out = rand(50, 20), np.int32([3, 49, 0, 3, 77]), np.ones((5, 20), "f4")
    build("""
        #[launch(over = out.shape(), block = (4, 32))]
        kernel fn k(table: &Tensor<f32>, ids: &Array<i32>, out: &mut Tensor<f32>) {
            out.store(table[ids.load::<1, 4>(POS.0).t(), POS.1 + iota::<1, 32>()], POS);
        }""").k(table, ids, out)
    assert (out[:4] == table[ids[:4]]).all() and not out[4].any()


def test_an_expert_chosen_by_the_data(build):
    a, w, experts, out = small(192, 96), small(3, 40, 96), np.int32([2, 0, 2]), np.zeros((192, 40), "f4")
    build("""
        #[launch(over = out.shape(), block = (64, 64))]
        kernel fn k(a: &Tensor<f16>, w: &Tensor<f16>, experts: &Array<i32>, out: &mut Tensor<f32>) {
            let ((top, left), mut sums) = (POS, Block::<f32, 64, 64>::splat(0.0));
            let expert = experts[top / 64] as usize;
            for k in (0..a.shape(1)).step_by(64) {
                sums += a.load::<64, 64>((top, k)) @ w.load::<64, 64>((expert, left, k)).t();
            }
            out.store(sums, POS);
        }""").k(a, w, experts, out)
    assert (out.reshape(3, 64, 40) == a.reshape(3, 64, 96).astype("f4") @ w[experts].swapaxes(1, 2)).all()


def test_a_quantized_view_as_an_operand(build, device):
    q = cubec.ops.quantize(rand(48, 64), cubec.QuantScheme("q4", block=(1, 32)), device=device)
    x, out = rand(16, 64), np.zeros((16, 48), "f4")
    build("""
        #[launch(over = out.shape(), block = (16, 48))]
        kernel fn k(x: &Tensor<f32>, w: &View<f32, (usize, usize)>, out: &mut Tensor<f32>) {
            out.store(x.load::<16, 64>(POS) @ w.load::<48, 64>(POS).t(), POS);
        }""").k(x, q, out)
    np.testing.assert_allclose(out, x @ cubec.ops.dequantize(q, device=device).T, atol=1e-4)


@pytest.mark.parametrize(
    "body, words",
    [
        ("x.store(x.load::<4, 4>(POS) + x.load::<4, 8>(POS), POS);", ["4", "8"]),
        ("x.store(x.load::<4, 8>(POS) @ x.load::<4, 4>(POS), POS);", ["4", "8"]),
        ("x[UNIT_POS, 0] = 1.0;", ["UNIT_POS"]),
        ("if x.load::<4, 4>(POS) > 0.0 { return; }", ["select"]),
    ],
)
def test_mistakes_are_located(body, words):
    with pytest.raises(cubec.CompileError) as caught:
        source = f"#[launch(over = x.shape(), block = (4, 4))]\nkernel fn k(x: &mut Tensor<f32>) {{\n{body}\n}}"
        cubec.compile(source, device="interp").k(rand(4, 4))
    explanation = "".join(line for line in str(caught.value).splitlines() if "|" not in line and "-->" not in line)
    assert caught.value.line == 3 and all(word in explanation for word in words)
