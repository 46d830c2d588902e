"""Every primitive operation: one row each. Dialects spell them and the interpreter computes them, by these names."""

from dataclasses import dataclass
from typing import Literal

from cubec.compiler.types import Scalar

Domain = Literal["any", "number", "integer", "float", "bits", "bool", "none"]


@dataclass(frozen=True)
class Operation:
    """Operands share one scalar or line type, from `domain`. On lines an operation works per lane.

    `result` is that type (`same`), its lanes as `bool` or `u32`, its lanes' type (`element`), a `pair` of it, a
    ballot, or nothing. `lane_operand` adds a last `u32` operand that names a unit of the plane.
    """

    name: str
    operands: int
    domain: Domain
    result: Literal["same", "bool", "u32", "element", "pair", "ballot", "unit"]
    summary: str
    effect: Literal["pure", "plane", "cube"] = "pure"
    lane_operand: bool = False


def accepts(domain: Domain, scalar: Scalar) -> bool:
    # The 8-bit floats are for storage and casts.
    is_float = scalar.is_float and scalar.bits > 8
    return {
        "any": True,
        "number": is_float or scalar.is_integer,
        "integer": scalar.is_integer,
        "float": is_float,
        "bits": not scalar.is_float,
        "bool": scalar.kind == "bool",
        "none": False,
    }[domain]


def _table(*rows: Operation) -> dict[str, Operation]:
    return {row.name: row for row in rows}


OPERATORS = _table(
    Operation("add", 2, "number", "same", "+"),
    Operation("sub", 2, "number", "same", "-"),
    Operation("mul", 2, "number", "same", "*"),
    Operation("div", 2, "number", "same", "/"),
    Operation("rem", 2, "number", "same", "%"),
    Operation("and", 2, "bits", "same", "&"),
    Operation("or", 2, "bits", "same", "|"),
    Operation("xor", 2, "bits", "same", "^"),
    Operation("shl", 2, "integer", "same", "<<"),
    Operation("shr", 2, "integer", "same", ">>"),
    Operation("eq", 2, "any", "bool", "=="),
    Operation("ne", 2, "any", "bool", "!="),
    Operation("lt", 2, "number", "bool", "<"),
    Operation("le", 2, "number", "bool", "<="),
    Operation("gt", 2, "number", "bool", ">"),
    Operation("ge", 2, "number", "bool", ">="),
    Operation("neg", 1, "number", "same", "-"),
    Operation("not", 1, "bits", "same", "!"),
)
BINARY_OPERATORS = {row.summary: row for row in OPERATORS.values() if row.operands == 2}

FUNCTIONS = _table(
    Operation("abs", 1, "number", "same", "Magnitude. The lowest signed integer stays as it is"),
    Operation("min", 2, "number", "same", "The smaller; the other operand if one is NaN. -0.0 is below 0.0"),
    Operation("max", 2, "number", "same", "The larger, likewise"),
    Operation("clamp", 3, "number", "same", "`min(max(x, low), high)`"),
    Operation("fma", 3, "float", "same", "`a * b + c`, rounded once"),
    Operation("sqrt", 1, "float", "same", "Square root"),
    Operation("rsqrt", 1, "float", "same", "`1 / sqrt(x)`"),
    Operation("cbrt", 1, "float", "same", "Cube root"),
    Operation("exp", 1, "float", "same", "e to the power x"),
    Operation("exp2", 1, "float", "same", "2 to the power x"),
    Operation("expm1", 1, "float", "same", "`exp(x) - 1`, accurate near zero"),
    Operation("log", 1, "float", "same", "Natural logarithm"),
    Operation("log2", 1, "float", "same", "Base-2 logarithm"),
    Operation("log10", 1, "float", "same", "Base-10 logarithm"),
    Operation("log1p", 1, "float", "same", "`log(1 + x)`, accurate near zero"),
    Operation("pow", 2, "float", "same", "x to the power y"),
    Operation("sin", 1, "float", "same", "Sine"),
    Operation("cos", 1, "float", "same", "Cosine"),
    Operation("tan", 1, "float", "same", "Tangent"),
    Operation("asin", 1, "float", "same", "Inverse sine"),
    Operation("acos", 1, "float", "same", "Inverse cosine"),
    Operation("atan", 1, "float", "same", "Inverse tangent"),
    Operation("atan2", 2, "float", "same", "The angle of the point (x, y), given y first"),
    Operation("sinh", 1, "float", "same", "Hyperbolic sine"),
    Operation("cosh", 1, "float", "same", "Hyperbolic cosine"),
    Operation("tanh", 1, "float", "same", "Hyperbolic tangent"),
    Operation("asinh", 1, "float", "same", "Inverse hyperbolic sine"),
    Operation("acosh", 1, "float", "same", "Inverse hyperbolic cosine"),
    Operation("atanh", 1, "float", "same", "Inverse hyperbolic tangent"),
    Operation("erf", 1, "float", "same", "Error function"),
    Operation("erfc", 1, "float", "same", "`1 - erf(x)`, accurate for a large x"),
    Operation("lgamma", 1, "float", "same", "Natural logarithm of the gamma function's magnitude"),
    Operation("sigmoid", 1, "float", "same", "The logistic function, `1 / (1 + exp(-x))`"),
    Operation("hypot", 2, "float", "same", "`sqrt(x * x + y * y)` without overflow on the way"),
    Operation("floor", 1, "float", "same", "Round down"),
    Operation("ceil", 1, "float", "same", "Round up"),
    Operation("trunc", 1, "float", "same", "Round toward zero"),
    Operation("round", 1, "float", "same", "Round to nearest, ties to even"),
    Operation("is_nan", 1, "float", "bool", "Whether x is NaN"),
    Operation("is_inf", 1, "float", "bool", "Whether x is infinite"),
    Operation("dot", 2, "number", "element", "`(a * b).sum()`"),
    Operation("div_ceil", 2, "integer", "same", "Quotient rounded up. Division by zero gives the dividend"),
    Operation("div_floor", 2, "integer", "same", "Quotient rounded down, likewise"),
    Operation("mod_floor", 2, "number", "same", "Remainder with the divisor's sign"),
    Operation("mul_hi", 2, "integer", "same", "The upper half of the full product"),
    Operation("saturating_add", 2, "integer", "same", "Sum, held to the type's range"),
    Operation("saturating_sub", 2, "integer", "same", "Difference, held to the type's range"),
    Operation("count_ones", 1, "integer", "u32", "Set bits"),
    Operation("leading_zeros", 1, "integer", "u32", "Clear bits above the highest set one"),
    Operation("trailing_zeros", 1, "integer", "u32", "Clear bits below the lowest set one"),
    Operation("reverse_bits", 1, "integer", "same", "Bits in the opposite order"),
    Operation("sync_cube", 0, "none", "unit", "Waits for the cube, and orders its shared and buffer memory", "cube"),
    Operation("cube_uniform", 1, "any", "same", "The first unit's x. It is a barrier, like `sync_cube`", "cube"),
    Operation("sync_plane", 0, "none", "unit", "Waits for the plane, and orders its memory", "plane"),
    Operation("plane_sum", 1, "number", "same", "Sum over the plane", "plane"),
    Operation("plane_prod", 1, "number", "same", "Product over the plane", "plane"),
    Operation("plane_min", 1, "number", "same", "Smallest in the plane", "plane"),
    Operation("plane_max", 1, "number", "same", "Largest in the plane", "plane"),
    Operation("plane_inclusive_sum", 1, "number", "same", "Sum over this unit and those before it", "plane"),
    Operation("plane_exclusive_sum", 1, "number", "same", "Sum over the units before this one", "plane"),
    Operation("plane_all", 1, "bool", "same", "Whether it holds for every unit", "plane"),
    Operation("plane_any", 1, "bool", "same", "Whether it holds for some unit", "plane"),
    Operation("plane_ballot", 1, "bool", "ballot", "One bit a unit, as a `Line<u32, 4>`", "plane"),
    Operation("plane_elect", 0, "none", "bool", "True for the plane's first unit", "plane"),
    Operation("plane_broadcast", 1, "any", "same", "The x of unit n", "plane", True),
    Operation("plane_shuffle", 1, "any", "same", "The x of unit n, which may differ by unit", "plane", True),
    Operation("plane_shuffle_xor", 1, "any", "same", "The x of unit `UNIT_POS_PLANE ^ n`", "plane", True),
    Operation("plane_shuffle_up", 1, "any", "same", "The x of the unit n before", "plane", True),
    Operation("plane_shuffle_down", 1, "any", "same", "The x of the unit n after", "plane", True),
)

# Lanes combine as a tree: each lane of the lower half with its mate in the upper half, until one is left.
LINE_REDUCTIONS = _table(
    Operation("line_sum", 1, "number", "element", "add"),
    Operation("line_min", 1, "number", "element", "min"),
    Operation("line_max", 1, "number", "element", "max"),
    Operation("line_all", 1, "bool", "element", "and"),
    Operation("line_any", 1, "bool", "element", "or"),
)

OPERATIONS = OPERATORS | FUNCTIONS | LINE_REDUCTIONS

# The checker writes it as `sin` and `cos`, so no later stage meets it.
SIN_COS = Operation("sin_cos", 1, "float", "pair", "`(sin(x), cos(x))`")

# These take their meaning from the result type, so the checker handles each itself.
CONVERSIONS = ("cast", "bitcast", "splat", "select")

# Operands after the place. All but `store` give the old value. `compare_exchange` compares bits.
ATOMICS: dict[str, tuple[int, Domain]] = {
    "load": (0, "number"),
    "store": (1, "number"),
    "swap": (1, "number"),
    "fetch_add": (1, "number"),
    "fetch_sub": (1, "number"),
    "fetch_min": (1, "number"),
    "fetch_max": (1, "number"),
    "fetch_and": (1, "integer"),
    "fetch_or": (1, "integer"),
    "fetch_xor": (1, "integer"),
    "compare_exchange": (2, "number"),
}

AXES = ("_X", "_Y", "_Z")
POSITIONS = (
    *(name + axis for name in ("ABSOLUTE_POS", "UNIT_POS", "CUBE_POS", "CUBE_COUNT") for axis in ("", *AXES)),
    "PLANE_DIM",
    "PLANE_POS",
    "UNIT_POS_PLANE",
)
