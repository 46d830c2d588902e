"""`std::activation`, and the fast `tanh`. The cheaper forms get every value of a 16-bit type, and are not rounded."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubec

SOURCE = """
use std::activation::gelu;

#[launch(units = x.len())]
kernel fn narrow(x: &mut Array<f32>) { x[ABSOLUTE_POS] = gelu::<%s, f32>(x[ABSOLUTE_POS]); }
"""
WORDS = np.arange(1 << 16, dtype="u4")
VALUES = np.concatenate([(WORDS << 16).view("f4"), WORDS.astype("u2").view("f2").astype("f4")])


@pytest.mark.parametrize("dtype, relative, absolute", [("f16", 5e-6, 2e-9), ("bf16", 9e-5, 1e-8)])
def test_narrow_gelu(device, dtype, relative, absolute):
    kernel = cubec.compile(SOURCE % dtype, device=device).narrow
    finite = VALUES[np.isfinite(VALUES)]
    kernel(result := finite.copy())
    expected = [x / 2 * math.erfc(-x / 2**0.5) for x in finite.tolist()]
    assert_allclose(result, expected, rtol=relative, atol=absolute)
    kernel(special := np.array([np.nan, np.inf, -np.inf], "f4"))
    assert_array_equal(special, [np.nan, np.inf, 0])


REFERENCES = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / 2**0.5),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


# The launch, the item, and the statement for each function.
FORMS = {
    "scalars": ("units = x.len()", "F", "out[ROW, ABSOLUTE_POS] = NAME(x[ABSOLUTE_POS]);"),
    "lines": ("units = x.lines()", "Line<F>", "out[ROW, ABSOLUTE_POS] = NAME(x[ABSOLUTE_POS]);"),
    "blocks": ("over = x.len(), block = 48", "F", "out.store(NAME(x.load::<1, 48>(POS)), (ROW, POS));"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype, relative, absolute", [("f2", 5e-4, 1e-7), ("f4", 1e-6, 5e-7), ("f8", 1e-14, 1e-15)])
def test_activations_need_no_generics(form, dtype, relative, absolute):
    x, out = np.linspace(-8, 8, 200).astype(dtype), np.zeros((5, 200), dtype)
    launch, item, statement = FORMS[form]
    body = "".join(statement.replace("ROW", str(at)).replace("NAME", name) for at, name in enumerate(REFERENCES))
    kernel = f"#[launch({launch})] kernel fn k<F: Float>(x: &Array<{item}>, out: &mut Tensor<{item}>) {{ {body} }}"
    cubec.compile("use std::activation::*;" + kernel, device="interp").k(x, out)
    assert_allclose(out, [each(x.astype("f8")) for each in REFERENCES.values()], rtol=relative, atol=absolute)


def test_fast_tanh(build, device):
    kernel = build("""
        #[fast_math] #[launch(units = x.lines())]
        kernel fn k(x: &mut Array<Line<f32>>) { x[ABSOLUTE_POS] = tanh(x[ABSOLUTE_POS]); }""").k
    x = np.concatenate([VALUES, np.linspace(-0.1, 0.1, 4096, dtype="f4")])
    kernel(result := x.copy())
    with np.errstate(invalid="ignore"):
        assert_allclose(result, np.tanh(x.astype("f8")), rtol=2**-10 if device == "cuda" else 2**-13)
    assert np.nanmax(abs(result)) == 1
    assert "tanh.approx.f32" in kernel.emit("cuda", x)
