"""Measures each math function's worst error over its whole domain, in units in the last place (ulp).

    python scripts/math_error.py [DEVICE ...] [--samples N] [--seed N] [--blocks] [--json FILE]

Prints a Markdown table, and exits with 1 if a result is outside `BOUNDS`. The reference for `f32` is `float64`, and for
`f64` it is the 80-bit `longdouble`, so `f64` is measured only where NumPy has that.
"""

import argparse
import ctypes
import ctypes.util
import functools
import itertools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cubec
from cubec.compiler import ops

Array = np.ndarray[Any, Any]

# Operands in one launch, so that the results fit any device's largest buffer.
LAUNCH = 1 << 19
# By type: its dtype, and its reference's.
DTYPES = {"f32": (np.float32, np.float64), "f64": (np.float64, np.longdouble)}


class LongDouble(ctypes.c_longdouble):
    """Unlike its base, ctypes does not round it to a Python float."""


def from_c(name: str) -> Callable[[Array], Array]:
    """A function that NumPy lacks, by the C library's form for `long double`."""

    def reference(x: Array) -> Array:
        library = ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase")
        function = ctypes.CFUNCTYPE(LongDouble, ctypes.c_longdouble)((f"{name}l", library))
        bits, places = np.unique(x.astype("f8").view("u8"), return_inverse=True)
        results = b"".join(bytes(function(each)) for each in bits.view("f8").tolist())
        return np.frombuffer(results, np.longdouble).astype(x.dtype)[places]

    return reference


def power(x: Array, y: Array) -> Array:
    """NumPy takes a square root for an exponent of 0.5 in some versions, which differs from C at -0.0 and -inf."""
    return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y))


REFERENCES = {
    "div": np.divide,
    "rem": np.fmod,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "hypot": np.hypot,
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    "pow": power,
    **{name: getattr(np, name) for name in ("sin", "cos", "tan")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
    **{name: from_c(name) for name in ("erf", "erfc", "lgamma")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}

# What every device keeps to, in both types. But for the first three and the last two, these are OpenCL's bounds.
BOUNDS = {
    "div": 0.5, "rem": 0, "sqrt": 0.5, "rsqrt": 2, "cbrt": 2, "hypot": 4, "exp": 3, "exp2": 3, "expm1": 3, "log": 3,
    "log2": 3, "log10": 3, "log1p": 2, "pow": 16, "sin": 4, "cos": 4, "tan": 5, "asin": 4, "acos": 4, "atan": 5,
    "atan2": 6, "sinh": 4, "cosh": 4, "tanh": 5, "asinh": 4, "acosh": 4, "atanh": 5, "erf": 16, "erfc": 16,
    "lgamma": 16, "sigmoid": 8,
}  # fmt: skip


class Worst(NamedTuple):
    """`ulp` is infinite if a NaN, an infinity or the sign of a zero is wrong."""

    ulp: float
    operands: list[float]
    result: float
    expected: float


def edges(dtype: Any) -> Array:
    """Where functions have special cases, overflow, or are hardest to reduce; with both signs."""
    info = np.finfo(dtype)
    smallest, limits = float(info.smallest_subnormal), [float(info.max), float(info.tiny)]
    turning = [0.5, 1, 2, 3, math.pi / 4, math.pi / 2, math.pi, 2.0**info.nmant, 2.0 ** (info.nmant + 1), limits[1]]
    turning += [abs(log(each)) for log in (math.log, math.log2) for each in (*limits, smallest)]
    turning += [math.log(limits[0]) + math.log(2), math.log(2) - math.log(smallest), 1 - math.log2(smallest)]
    # Where `erfc` becomes subnormal and zero, and where `lgamma` overflows.
    turning += [9.1945, 10.0542, 4.085e36] if info.bits == 32 else [26.5433, 27.2264, 2.55e305]
    # The nearest to a multiple of pi / 2, below 8192 and of all.
    turning += [252.89820861816406, 16367173 * 2.0**72, 6381956970095103 * 2.0**797 if info.bits == 64 else 1e22]
    centres = np.array(turning, dtype)
    around = [np.nextafter(centres, dtype(0)), centres, np.nextafter(centres, dtype(np.inf))]
    positive = np.concatenate([np.array([0, smallest, limits[0], np.inf, np.nan], dtype), *around])
    return np.concatenate([positive, -positive])


def operands(dtype: Any, samples: int, seed: int) -> Array:
    """Two rows: every pair of edge values, and then `samples` pairs in equal shares of several kinds."""
    random, info, shape = np.random.default_rng(seed), np.finfo(dtype), (2, samples // 8)
    signs = random.choice([-1.0, 1.0], shape)
    patterns = [np.frombuffer(random.bytes(2 * shape[1] * info.bits // 8), dtype).reshape(shape) for _ in range(2)]
    near_one = 1 + signs * 2 ** random.uniform(-info.nmant, -1, shape)
    # Exponents that take these bases over the whole range of results.
    bases = np.where(signs[1] > 0, near_one[0], 2 ** random.uniform(-4, 4, shape[1])).astype(dtype)
    logarithms = random.uniform(info.minexp - info.nmant - 2, info.maxexp + 1, shape)
    kinds = [
        np.array(list(itertools.product(edges(dtype), repeat=2))).T,
        *patterns,
        signs * 2 ** random.uniform(-14, 14, shape),
        random.uniform(-2, 2, shape),
        np.stack([logarithms[0], random.integers(-20, 20, shape[1])]),
        np.stack([bases, logarithms[1] / np.log2(bases)]),
        near_one * signs[::-1],
        np.round(signs * 2 ** random.uniform(0, 20, shape)) * (math.pi / 2),
    ]
    return np.concatenate([each.astype(dtype) for each in kinds], axis=1)


@functools.cache
def cases(kind: str, samples: int, seed: int) -> tuple[Array, list[Array]]:
    """The operands, and each function's results in the wider type."""
    dtype, wide = DTYPES[kind]
    x = operands(dtype, samples, seed)
    return x, [function(*x[: ops.OPERATIONS[name].operands].astype(wide)) for name, function in REFERENCES.items()]


def errors(results: Array, exact: Array, least: Array | float = 0) -> Array:
    """In ulp of the exact result, or of a larger `least`. An infinity counts as the next power of two."""
    info, wide = np.finfo(results.dtype), exact.dtype.type
    top = np.ldexp(wide(1), info.maxexp)
    actual, wanted = np.clip(results.astype(wide), -top, top), np.clip(exact, -top, top)
    scale = np.maximum(np.abs(wanted), least)
    exponent = np.where(scale == 0, info.minexp, np.clip(np.frexp(scale)[1] - 1, info.minexp, info.maxexp - 1))
    distance = np.ldexp(np.abs(actual - wanted), info.nmant - exponent)
    is_special = np.isinf(exact) | (exact == 0)
    is_wrong = (is_special & ((results != exact) | (np.signbit(results) != np.signbit(exact)))) | np.isnan(results)
    return np.where(np.isnan(exact), np.where(np.isnan(results), 0, np.inf), np.where(is_wrong, np.inf, distance))


def source(in_blocks: bool) -> str:
    calls = [
        f"a {row.summary} b" if row.name in ops.OPERATORS else f"{row.name}({', '.join('ab'[: row.operands])})"
        for row in map(ops.OPERATIONS.__getitem__, REFERENCES)
    ]
    if in_blocks:
        return f"""
            #[launch(over = x.shape(1), block = 512)]
            kernel fn every<F: Float>(x: &Tensor<F>, out: &mut Tensor<F>) {{
                let (a, b) = (x.load::<1, 512>((0, POS)), x.load::<1, 512>((1, POS)));
                {" ".join(f"out.store({call}, ({at}, POS));" for at, call in enumerate(calls))}
            }}
        """
    return f"""
        #[launch(units = x.shape(1))]
        kernel fn every<F: Float>(x: &Tensor<F>, out: &mut Tensor<F>) {{
            let (a, b) = (x[0, ABSOLUTE_POS], x[1, ABSOLUTE_POS]);
            {" ".join(f"out[{at}, ABSOLUTE_POS] = {call};" for at, call in enumerate(calls))}
        }}
    """


def kinds_on(device: str) -> list[str]:
    can_judge = np.finfo(np.longdouble).nmant >= 63
    return ["f32", "f64"] if can_judge and "f64" in cubec.device(device).features else ["f32"]


@np.errstate(all="ignore")
def measure(device: str, kind: str, samples: int, seed: int = 0, in_blocks: bool = False) -> dict[str, Worst]:
    x, expected = cases(kind, samples, seed)
    out, worst = np.zeros((len(REFERENCES), x.shape[1]), x.dtype), {}
    kernel = cubec.compile(source(in_blocks), device=device).every
    for start in range(0, x.shape[1], LAUNCH):
        kernel(x[:, start : start + LAUNCH], out[:, start : start + LAUNCH])
    for name, results, exact in zip(REFERENCES, out, expected, strict=True):
        # For a negative x, `lgamma` is a difference of terms of about 16, which cancel near its zeros.
        ulps = errors(results, exact, (x[0] < 0) * 16.0 * (name == "lgamma"))
        at = int(np.argmax(ulps))
        given = x[: ops.OPERATIONS[name].operands, at].tolist()
        worst[name] = Worst(float(ulps[at]), given, float(results[at]), float(exact[at]))
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", nargs="*", metavar="DEVICE", help="by default, the fastest")
    parser.add_argument("--samples", type=int, default=1 << 20, help="for f32; f64 gets a quarter as many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--blocks", action="store_true", help="in a block kernel, which has its own code on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each worst case there")
    options = parser.parse_args()
    columns = {
        f"{device} {kind}": measure(
            device, kind, options.samples // (4 if kind == "f64" else 1), options.seed, options.blocks
        )
        for device in options.devices or [cubec.device().name]
        for kind in kinds_on(device)
    }
    print(f"| Function | Bound | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    for name, bound in BOUNDS.items():
        print(f"| `{name}` | {bound} | {' | '.join(f'{column[name].ulp:.2f}' for column in columns.values())} |")
    if options.json:
        # As text, since JSON has no NaN or infinity.
        table = {
            title: {
                name: {key: repr(value) for key, value in worst._asdict().items()} for name, worst in column.items()
            }
            for title, column in columns.items()
        }
        options.json.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
    outside = [
        f"{title} {name}: {worst}"
        for title, column in columns.items()
        for name, worst in column.items()
        if worst.ulp > BOUNDS[name]
    ]
    for line in outside:
        print(f"outside its bound: {line}", file=sys.stderr)
    return int(bool(outside))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except cubec.Error as error:
        sys.exit(f"error: {error}")
