"""The forms that a math function takes. Its values are judged in test_operations.py and emit/test_accuracy.py."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cubec

# By call. `y` is `x + 1`.
REFERENCES = {
    "log10(x)": np.log10,
    "cbrt(x)": np.cbrt,
    "sin_cos(x).0": np.sin,
    "sin_cos(x).1": np.cos,
    "asinh(x)": np.arcsinh,
    "acosh(y)": lambda x: np.arccosh(x + 1),
    "atanh(x)": np.arctanh,
    "erfc(x)": np.vectorize(math.erfc),
    "lgamma(x)": np.vectorize(math.lgamma),
    "sigmoid(x)": lambda x: 1 / (1 + np.exp(-x)),
}
# The launch, the item, how it is read, and how a result is written.
FORMS = {
    "scalars": ("units = a.len()", "F", "a[ABSOLUTE_POS]", "out[{0}, ABSOLUTE_POS] = {1};"),
    "lines": ("units = a.lines()", "Line<F>", "a[ABSOLUTE_POS]", "out[{0}, ABSOLUTE_POS] = {1};"),
    "blocks": ("over = a.len(), block = 32", "F", "a.load::<1, 32>(POS)", "out.store({1}, ({0}, POS));"),
}


def as_method(call):
    name, rest = call.split("(")
    return f"{rest[0]}.{name}({rest[1:]}"


@pytest.mark.parametrize("dtype", ["f2", "f8"])
@pytest.mark.parametrize("form", FORMS)
def test_functions_and_methods_of_every_shape(form, dtype):
    launch, item, read, write = FORMS[form]
    calls = [*REFERENCES, *map(as_method, REFERENCES)]
    a, out = np.arange(1, 49, dtype=dtype) / 64, np.zeros((len(calls), 48), dtype)
    source = f"""
        #[launch({launch})]
        kernel fn main<F: Float>(a: &Array<{item}>, out: &mut Tensor<{item}>) {{
            let x = {read};
            let y = x + 1.0;
            {" ".join(write.format(at, call) for at, call in enumerate(calls))}
        }}
    """
    cubec.compile(source, device="interp").main(a, out)
    assert_allclose(
        out, [each(a.astype("f8")) for each in REFERENCES.values()] * 2, rtol=max(np.finfo(dtype).eps, 1e-14)
    )


def test_constants_and_attributes():
    module = cubec.compile(
        """
        const ROOT = cbrt(27.0f64);
        const BOTH: (f64, f64) = sin_cos(0.5);
        const NEAR_ZERO: f64 = lgamma(1.0000000009313226);
        #[launch(units = (log10(x) + x.cbrt()) as usize)]
        #[require(f32::sin_cos(x).0 > 0.8 && sigmoid(x) == 1.0 && lgamma(x) > 5900.0 && erfc(x) == 0.0)]
        kernel fn main(x: f32, out: &mut Array<f32>) {
            let (sine, cosine) = sin_cos({ out[ABSOLUTE_POS] += 1.0; 0.0 });
            out[ABSOLUTE_POS] += sine + cosine;
        }
        """,
        device="interp",
    )
    assert (module.ROOT, tuple(module.BOTH)) == (3, (math.sin(0.5), math.cos(0.5)))
    assert_allclose(module.NEAR_ZERO, -np.euler_gamma * 2**-30 + math.pi**2 / 12 * 2**-60, rtol=1e-14)
    module.main(1000.0, out := np.zeros(16, "f4"))
    assert out.tolist() == [2] * 13 + [0] * 3
    with pytest.raises(cubec.LaunchError, match="sin_cos"):
        module.main(999.0, out)


def test_a_program_keeps_its_own_functions_and_methods_of_these_names():
    out = np.zeros(6, "f4")
    cubec.compile(
        """
        use std::activation::sigmoid;
        fn cbrt(x: f32, factor: f32) -> f32 { x * factor }
        trait Own { fn sigmoid(self) -> Self; fn sin_cos(self) -> f32; }
        impl Own for f32 {
            fn sigmoid(self) -> f32 { 10.0 * sigmoid(self) }
            fn sin_cos(self) -> f32 { 7.0 }
        }
        #[launch(units = 1)]
        kernel fn main(zero: f32, out: &mut Array<f32>) {
            let others = (zero as f16).sigmoid() as f32;
            let results = [cbrt(2.0, 3.0), zero.sigmoid(), f32::sigmoid(zero), zero.sin_cos(), sin_cos(zero).1, others];
            for at in 0..6 { out[at] = results[at]; }
        }
        """,
        device="interp",
    ).main(0.0, out)
    assert out.tolist() == [6, 5, 5, 7, 1, 0.5]


def test_sin_cos_takes_only_floats():
    with pytest.raises(cubec.CompileError, match="`sin_cos` takes floats"):
        cubec.compile("#[launch(units = 1)] kernel fn main(n: i32) { sin_cos(n); }", device="interp").main(1)
