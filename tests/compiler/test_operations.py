"""Every row of `ops` on every type that it takes, on edge values, against a reference that is written out here."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.random_programs import values
from support.random_programs.expressions import applied

import cubec
from cubec.compiler import arithmetic, libm, ops, types
from cubec.compiler.types import BOOL, F32, I32, U32

SCALARS = list(types.SCALARS.values())
PURE = [row for row in (ops.OPERATORS | ops.FUNCTIONS).values() if row.effect == "pure"]
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


@pytest.fixture
def target(device):
    return cubec.device(device).target


def require(target, scalar):
    if not is_supported(target, scalar):
        pytest.skip(f"this device has no {scalar}")


def is_supported(target, scalar):
    return scalar.bits < 64 or ("f64" if scalar.is_float else "i64") in target.features


def numbers(array):
    return array.tolist() if array.dtype.kind in "biu" else array.astype("f8").tolist()


def wrapped(scalar, number):
    return (number - scalar.lowest) % 2**scalar.bits + scalar.lowest


def held(scalar, number):
    return max(scalar.lowest, min(scalar.highest, number))


def nearest(scalar, number):
    """Rounds an exact number to a float type, once."""
    info = ml_dtypes.finfo(values.dtype_of(scalar))
    if number == 0 or number != number:
        return float(number)
    magnitude = math.inf
    if abs(number) < 2**1024:
        exact = abs(Fraction(number))
        top = int(exact * 2**1100).bit_length() - 1101
        step = Fraction(2) ** (max(top, int(info.minexp)) - int(info.nmant))
        magnitude = round(exact / step) * step
    if magnitude > float(info.max):
        magnitude = float(info.max) if scalar.bits == 8 else math.inf
    return -float(magnitude) if number < 0 else float(magnitude)


def integer_reference(name, scalar, a, b, c):
    binary, quotient = f"{a % 2**scalar.bits:0{scalar.bits}b}", Fraction(a, b or 1)
    results = {
        "add": a + b, "sub": a - b, "mul": a * b, "dot": a * b, "neg": -a, "abs": abs(a),
        "div": math.trunc(quotient), "div_ceil": math.ceil(quotient), "div_floor": math.floor(quotient),
        "rem": a - math.trunc(quotient) * (b or 1), "mod_floor": a - math.floor(quotient) * (b or 1),
        "and": a & b, "or": a | b, "xor": a ^ b, "not": 1 - a if scalar is BOOL else -1 - a,
        "shl": a * 2 ** (b % scalar.bits), "shr": a // 2 ** (b % scalar.bits), "mul_hi": a * b // 2**scalar.bits,
        "min": min(a, b), "max": max(a, b), "clamp": min(max(a, b), c),
        "saturating_add": held(scalar, a + b), "saturating_sub": held(scalar, a - b),
        "count_ones": binary.count("1"), "reverse_bits": int(binary[::-1], 2),
        "leading_zeros": scalar.bits - len(binary.lstrip("0")), "trailing_zeros": scalar.bits - len(binary.rstrip("0")),
    }  # fmt: skip
    return wrapped(scalar, results[name])


def extreme(a, b, sign):
    """The smaller for a sign of 1, and the larger for -1."""
    options = [each for each in (a, b) if each == each] or [a]
    return sorted(options, key=lambda each: (sign * each, sign * math.copysign(1, each)))[0]


def fused(a, b, c):
    if not math.isfinite(a) or not math.isfinite(b) or a == 0 or b == 0:
        return a * b + c
    return Fraction(a) * Fraction(b) + Fraction(c) if math.isfinite(c) else c


def floored_remainder(a, b):
    remainder = np.fmod(a, b)
    return remainder + b if remainder and (remainder < 0) != (b < 0) else remainder


# Rounding these to f64 and then to a narrower type is the same as rounding once.
EXACT = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "dot": np.multiply, "div": np.divide, "rem": np.fmod,
    "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "round": np.rint, "fma": fused, "mod_floor": floored_remainder, "is_nan": np.isnan, "is_inf": np.isinf,
    "min": lambda a, b: extreme(a, b, 1), "max": lambda a, b: extreme(a, b, -1),
    "clamp": lambda a, b, c: extreme(extreme(a, b, -1), c, 1),
}  # fmt: skip
APPROXIMATE = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh hypot".split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    "rsqrt": lambda a: 1 / np.sqrt(a), "pow": np.float_power, "erf": math.erf, "erfc": math.erfc,
    "log10": np.log10, "cbrt": np.cbrt, "lgamma": libm.lgamma,
    "sigmoid": lambda a: 1 / (1 + np.exp(-np.longdouble(a))),
}  # fmt: skip
HELD_IN_WGSL = ("min", "max", "clamp", "is_nan", "is_inf", "floor", "ceil", "lt", "le", "gt", "ge", "eq", "ne")


def reference(row, scalar, operands):
    if row.name in COMPARISONS:
        return COMPARISONS[row.name](*operands[:2])
    if not scalar.is_float:
        return integer_reference(row.name, scalar, *operands)
    result = (EXACT.get(row.name) or APPROXIMATE[row.name])(*operands[: row.operands])
    return bool(result) if row.result == "bool" else nearest(scalar, result if row.name == "fma" else float(result))


def is_same(actual, expected):
    if isinstance(expected, float):
        return actual != actual if expected != expected else actual.hex() == expected.hex()
    return actual == expected


def is_close(scalar, actual, expected, steps, floor=0.0):
    """Within `steps` units in the last place. A narrow float is rounded from an `f32`, so it gets one."""
    info = ml_dtypes.finfo(values.dtype_of(scalar))
    step = max(abs(expected) * float(info.eps), float(info.smallest_subnormal))
    allowed = max(step * (steps if scalar.bits >= 32 else max(1, steps * 2.0**-23 / float(info.eps))), floor)
    return is_same(actual, expected) or (math.isfinite(expected) and abs(actual - expected) <= allowed)


def is_right(row, scalar, operands, actual, expected, is_wgsl):
    if not scalar.is_float or row.name in HELD_IN_WGSL:
        return is_same(actual, expected)
    if not is_wgsl:
        return is_close(scalar, actual, expected, 16) if row.name in APPROXIMATE else is_same(actual, expected)
    # WGSL promises nothing for NaN, infinities, subnormals, a zero's sign, or a divisor near the ends of the range.
    if not all(each == 0 or 2.0**-125 < abs(each) < 2.0**125 for each in (*operands[: row.operands], expected)):
        return True
    if row.name == "fma":
        product = operands[0] * operands[1]
        return abs(product) > 2.0**125 or is_close(scalar, actual, expected, 1, abs(product) * 2.0**-23)
    if row.name in APPROXIMATE:
        return is_close(scalar, actual, expected, 4096, 2.0**-11)
    return is_close(scalar, actual, expected, 3) if row.name in ("div", "sqrt") else actual == expected


def operands_of(scalar):
    """Every pair of edge values, each with some third."""
    edges = values.edges(scalar)
    triples = [(a, b, edges[at * 7 // 3 % len(edges)]) for at, (a, b) in enumerate(itertools.product(edges, edges))]
    return [values.from_bits(scalar, list(column)) for column in zip(*triples, strict=True)]


def rows_of(scalar):
    rows = [row for row in PURE if ops.accepts(row.domain, scalar)]
    return [row for row in rows if row.name != "neg" or scalar.kind != "unsigned"]


@pytest.mark.parametrize("scalar", SCALARS, ids=str)
def test_every_pure_operation(build, target, scalar):
    require(target, scalar)
    rows, inputs = rows_of(scalar), operands_of(scalar)
    statements = [
        f"counts[{at}, ABSOLUTE_POS] = {value} as u32;"
        if row.result in ("bool", "u32")
        else f"out[{at}, ABSOLUTE_POS] = {value};"
        for at, row in enumerate(rows)
        for value in [applied(row, list("abc"[: row.operands]))]
    ]
    out, counts = (np.zeros((len(rows), len(inputs[0])), dtype) for dtype in (inputs[0].dtype, "u4"))
    build(f"""
        #[launch(units = x.shape(1))]
        kernel fn main(x: &Tensor<{scalar}>, out: &mut Tensor<{scalar}>, counts: &mut Tensor<u32>) {{
            let (a, b, c) = (x[0, ABSOLUTE_POS], x[1, ABSOLUTE_POS], x[2, ABSOLUTE_POS]);
            {" ".join(statements)}
        }}
    """).main(np.stack(inputs), out, counts)
    cases, wrong = list(zip(*map(numbers, inputs), strict=True)), {}
    for at, row in enumerate(rows):
        results = numbers((counts if row.result in ("bool", "u32") else out)[at])
        distinct = {repr(case[: row.operands]): (case, result) for case, result in zip(cases, results, strict=True)}
        for case, actual in distinct.values():
            expected = reference(row, scalar, case)
            if not is_right(row, scalar, case, actual, expected, target.name == "wgsl"):
                wrong.setdefault(row.name, f"{row.name}{case[: row.operands]} is {actual}, not {expected}")
    assert not wrong, "\n".join(wrong.values())


def cast_reference(source, result, number):
    if source is result:
        return number
    if result.is_float:
        return nearest(result, number)
    if isinstance(number, float):
        return 0 if number != number else int(held(result, number))
    return wrapped(result, number)


@pytest.mark.parametrize("scalar", SCALARS, ids=str)
def test_the_constant_folder(scalar):
    for row in rows_of(scalar):
        result = {"bool": BOOL, "u32": U32}.get(row.result, scalar)
        for case in list(zip(*map(numbers, operands_of(scalar)), strict=True))[:: 1 if row.operands > 1 else 11]:
            actual = arithmetic.apply(row.name, result, scalar, case[: row.operands])
            assert is_right(row, scalar, case, actual, reference(row, scalar, case), False), (row.name, case, actual)
    for result, number in itertools.product(SCALARS[1:], numbers(cast_inputs(scalar))):
        assert is_same(arithmetic.apply("cast", result, scalar, [number]), cast_reference(scalar, result, number)), (
            result,
            number,
        )


def cast_inputs(scalar):
    bits = np.random.default_rng(0).integers(0, 2 if scalar is BOOL else 2**scalar.bits, 200, "u8").tolist()
    return values.from_bits(
        scalar, values.edges(scalar) + (list(range(256)) if scalar.is_float and scalar.bits == 8 else bits)
    )


@pytest.mark.parametrize("scalar", SCALARS, ids=str)
def test_every_cast(build, target, scalar):
    require(target, scalar)
    results, x = [each for each in SCALARS if each is not BOOL and is_supported(target, each)], cast_inputs(scalar)
    # Each result is stored as two words, so that there are few buffers.
    statements = [
        f"out[{at}, ABSOLUTE_POS, 0] = bitcast::<Line<u32, 2>>(x[ABSOLUTE_POS] as {each});"
        if each.bits == 64
        else f"out[{at}, ABSOLUTE_POS, 0][0] = bitcast::<u{each.bits}>(x[ABSOLUTE_POS] as {each}) as u32;"
        for at, each in enumerate(results)
    ]
    out = np.zeros((len(results), len(x), 2), "u4")
    build(f"""
        #[launch(units = x.len())]
        kernel fn main(x: &Array<{scalar}>, out: &mut Tensor<Line<u32, 2>>) {{ {" ".join(statements)} }}
    """).main(x, out)
    wrong = {}
    for result, words in zip(results, out, strict=True):
        actuals = numbers(values.from_bits(result, words.view("u8").ravel().tolist()))
        for number, actual in zip(numbers(x), actuals, strict=True):
            if not is_same(actual, expected := cast_reference(scalar, result, number)):
                wrong.setdefault(result, f"{number} as {result} is {actual}, not {expected}")
    assert not wrong, "\n".join(wrong.values())


@pytest.mark.parametrize("kind", ["i8", "u16", "i32", "u64", "f16", "f32"])
def test_line_reductions(build, target, kind):
    scalar = types.SCALARS[kind]
    require(target, scalar)
    x = np.random.default_rng(0).integers(0, 9 if scalar.is_float else 120, (6, 8)).astype(values.dtype_of(scalar))
    x[0], x[1] = 0, 1
    out = np.zeros((6, 6), x.dtype)
    build(f"""
        #[launch(units = x.lines())]
        kernel fn main(x: &Array<Line<{kind}, 8>>, out: &mut Tensor<{kind}>) {{
            let v = x[ABSOLUTE_POS];
            let set = v != 0 as {kind};
            let results = [v.sum(), v.min(), v.max(), set.all() as {kind}, set.any() as {kind}, dot(v, v)];
            for at in 0..6 {{ out[at, ABSOLUTE_POS] = results[at]; }}
        }}
    """).main(x.ravel(), out)
    expected = x.sum(1, x.dtype), x.min(1), x.max(1), x.all(1), x.any(1), (x * x).sum(1, x.dtype)
    assert out.tolist() == np.array(expected, x.dtype).tolist()
    assert len(ops.LINE_REDUCTIONS) == 5


def plane_reference(x, lane):
    """For the values of one plane, by the call that gives each. A unit that does not exist stands for the caller."""

    def of(source):
        return x[source if 0 <= source < len(x) else lane]

    return {
        "plane_sum(x)": x.sum(dtype=x.dtype),
        "plane_prod(select(UNIT_POS_PLANE < 3, x, 1 as T))": x[:3].prod(dtype=x.dtype),
        "plane_min(x)": x.min(),
        "plane_max(x)": x.max(),
        "plane_inclusive_sum(x)": x[: lane + 1].sum(dtype=x.dtype),
        "plane_exclusive_sum(x)": x[:lane].sum(dtype=x.dtype),
        "plane_all(x > 1 as T) as T": (x > 1).all(),
        "plane_any(x > 2 as T) as T": (x > 2).any(),
        "count_ones(plane_ballot(x > 1 as T)).sum() as T": (x > 1).sum(),
        "(plane_ballot(x > 1 as T)[0] & 7) as T": sum(2**at for at, each in enumerate(x[:3]) if each > 1),
        "plane_elect() as T": lane == 0,
        "plane_broadcast(x, 1)": of(1),
        "plane_shuffle(x, UNIT_POS_PLANE * 3 % 7)": of(lane * 3 % 7),
        "plane_shuffle_xor(x, 5)": of(lane ^ 5),
        "plane_shuffle_up(x, 2)": of(lane - 2),
        "plane_shuffle_down(x, 3)": of(lane + 3),
        "{ sync_plane(); plane_shuffle_down(x, u32::MAX) }": of(-1),
    }


@pytest.mark.parametrize("units", [64, 43])
@pytest.mark.parametrize("kind", ["u8", "i16", "i32", "u64", "f16", "f32", "f64"])
def test_every_plane_operation(build, target, kind, units):
    scalar = types.SCALARS[kind]
    require(target, scalar)
    x = np.random.default_rng(units).integers(1, 4, 2 * units).astype(values.dtype_of(scalar))
    if scalar.is_integer:
        # So that sums wrap, and both halves of a wide value matter.
        x[::3] += x.dtype.type(scalar.highest // 3)
    calls = list(plane_reference(x, 0))
    assert all(f"{row.name}(" in "".join(calls) for row in ops.FUNCTIONS.values() if row.effect == "plane")
    out, places = np.zeros((len(calls) + 1, len(x)), x.dtype), np.zeros((3, len(x)), "u4")
    build(f"""
        #[launch(cubes = 2, cube_dim = {units})]
        kernel fn main<T: Numeric>(given: &Array<T>, out: &mut Tensor<T>, places: &mut Tensor<u32>) {{
            let x = given[ABSOLUTE_POS];
            {" ".join(f"out[{at}, ABSOLUTE_POS] = {call};" for at, call in enumerate([*calls, "cube_uniform(x)"]))}
            places[0, ABSOLUTE_POS] = PLANE_DIM as u32;
            places[1, ABSOLUTE_POS] = PLANE_POS as u32;
            places[2, ABSOLUTE_POS] = UNIT_POS_PLANE as u32;
        }}
    """).main(x, out, places)
    width = int(places[0, 0])
    for position in range(len(x)):
        plane, lane = divmod(position % units, width)
        assert places[:, position].tolist() == [width, plane, lane]
        cube = x[position // units * units :][:units]
        expected = plane_reference(cube[plane * width :][:width], lane)
        assert dict(zip(calls, out[:-1, position], strict=True)) == expected, position
        assert out[-1, position] == cube[0]


def atomic_reference(name, scalar, old, operand):
    """What the cell holds afterwards."""
    if name.startswith("fetch_"):
        return reference(ops.OPERATIONS[name.removeprefix("fetch_")], scalar, (old, operand, 0))
    if name == "compare_exchange":
        return 7 if is_same(old, operand) else old
    return old if name == "load" else operand


@pytest.mark.parametrize("space", ["buffer", "shared"])
@pytest.mark.parametrize("scalar", [U32, I32, F32], ids=str)
def test_every_atomic(build, scalar, space):
    names = [name for name, (_, domain) in ops.ATOMICS.items() if ops.accepts(domain, scalar)]
    old, operand, _ = operands_of(scalar)
    if scalar is F32:
        old, operand = np.array(list(itertools.product([0.0, 1.5, -1.5, 3e9, -0.25, 7.0], repeat=2)), "f4").T.copy()
    statements = []
    for at, name in enumerate(names):
        cell = f"cells[{at}, ABSOLUTE_POS]"
        call = f".{name}({', '.join(['x', f'7 as {scalar}'][: ops.ATOMICS[name][0]])})"
        result = "" if name == "store" else f"seen[{at}, ABSOLUTE_POS] = "
        if space == "buffer":
            statements.append(f"{result}{cell}{call};")
        else:
            statements.append(f"own[UNIT_POS].store({cell}.load()); {result}own[UNIT_POS]{call};")
            statements.append(f"{cell}.store(own[UNIT_POS].load());")
    cells, seen = np.tile(old, (len(names), 1)), np.tile(old, (len(names), 1)) * 0 + 1
    build(f"""
        #[launch(cubes = div_ceil(given.len(), 32), cube_dim = 32)]
        kernel fn main(given: &Array<{scalar}>, cells: &mut Tensor<Atomic<{scalar}>>, seen: &mut Tensor<{scalar}>) {{
            shared own: [Atomic<{scalar}>; 32];
            let x = given[ABSOLUTE_POS];
            {" ".join(statements)}
        }}
    """).main(operand, cells, seen)
    for at, name in enumerate(names):
        pairs = zip(old.tolist(), operand.tolist(), strict=True)
        assert cells[at].tolist() == [atomic_reference(name, scalar, *pair) for pair in pairs], name
        assert name == "store" or seen[at].tolist() == old.tolist(), name


@pytest.mark.parametrize("scalar", [U32, I32, F32], ids=str)
def test_contended_atomics_lose_no_update(build, scalar):
    cells, tickets = np.array([0, 5000, 5000, 0], values.dtype_of(scalar)), np.zeros(600, values.dtype_of(scalar))
    build("""
        #[launch(units = tickets.len())]
        kernel fn main<T: Numeric>(cells: &mut Array<Atomic<T>>, tickets: &mut Array<T>) {
            tickets[ABSOLUTE_POS] = cells[0].fetch_add(1 as T);
            cells[1].fetch_sub(2 as T);
            cells[2].fetch_min((ABSOLUTE_POS + 3) as T);
            cells[3].fetch_max(ABSOLUTE_POS as T);
            cells[4].fetch_add(1 as T);
        }
    """).main(cells, tickets)
    assert cells.tolist() == [600, 3800, 3, 599]
    assert sorted(tickets.tolist()) == list(range(600))


@pytest.mark.parametrize("use", ["", "seen[ABSOLUTE_POS] ="])
def test_float_atomics_keep_subnormals(build, device, use):
    if device.startswith("wgpu"):
        pytest.skip("WGSL lets a driver flush a sum")
    least = np.finfo("f4").smallest_subnormal
    cells, x = np.array([0, 3 * least, 0, 2**-126], "f4"), np.array([least, 0, 0, -least], "f4")
    build(f"""#[launch(units = 400)]
        kernel fn main(cells: &mut Array<Atomic<f32>>, x: &Array<f32>, seen: &mut Array<f32>) {{
            {use} cells[ABSOLUTE_POS % 4].fetch_add(x[ABSOLUTE_POS % 4]);
        }}""").main(cells, x, seen := np.zeros(400, "f4"))
    assert not use or sorted(seen.view("u4")[::4]) == list(range(100))
    assert cells.view("u4").tolist() == [100, 3, 0, 2**23 - 100]
