"""The words that the language gives a meaning, with what an editor says about each: a summary by its signature."""

from __future__ import annotations

import re

from cubec.compiler import ops, types
from cubec.compiler.check.blocks import REDUCTIONS
from cubec.compiler.check.paths import MATH
from cubec.compiler.syntax import builder

# Those added here can also be names.
KEYWORDS = builder.KEYWORDS | {"kernel", "mod", "self", "shared"}
ITEM_KEYWORDS = ("const", "enum", "fn", "impl", "kernel", "mod", "pub", "struct", "trait", "type", "use")


def by_name(entries: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Each signature and its summary. A later one replaces an earlier one of the same name."""
    return {re.split(r"\W", entry[0].removeprefix("const "))[0]: entry for entry in entries.items()}


_BOUNDS = {"number": "Numeric", "integer": "Int", "float": "Float", "any": "Scalar"}
_RESULTS = {"same": "T", "bool": "bool", "u32": "u32", "element": "T", "pair": "(T, T)", "ballot": "Line<u32, 4>"}
_OPERANDS = {"atan2": "y x", "clamp": "x low high", "dot": "a b", "fma": "a b c"}


def _operation(name: str, row: ops.Operation, is_method: bool = False) -> tuple[str, str]:
    operand = "bool" if row.domain == "bool" else "T"
    parameters = [f"{each}: {operand}" for each in _OPERANDS.get(row.name, "x y").split()[: row.operands]]
    parameters = ["self"] * is_method + parameters[is_method:] + ["n: u32"] * row.lane_operand
    generics = f"<T: {_BOUNDS[row.domain]}>" if row.domain in _BOUNDS else ""
    result = "" if row.result == "unit" else f" -> {_RESULTS[row.result].replace('T', operand)}"
    summary = f"`x {row.summary} y`" if row.name in ops.OPERATORS else row.summary
    return f"{name}{generics}({', '.join(parameters)}){result}", summary


FUNCTIONS = dict(_operation(name, row) for name, row in (ops.FUNCTIONS | {"sin_cos": ops.SIN_COS}).items()) | {
    "select<T>(condition: bool, if_true: T, if_false: T) -> T": "Evaluates both and picks one, per lane",
    "bitcast<T>(x) -> T": "The same bits as another type of the same size",
    "iota<const R: usize, const C: usize>() -> Block<usize, R, C>": "The numbers from 0, row by row",
    "map(f, a, ...) -> Block": "Calls a function of scalars for each element. The arguments broadcast",
    "print(format: str, ...)": "Prints a line, with a value for each `{}`",
    "assert(condition: bool, why: str)": "With `debug=True`, raises `KernelError` where it does not hold",
    "static_assert(comptime condition: bool, why: str)": "A compile error where it does not hold",
    "size_of<T>() -> usize": "Bytes in a scalar or a line",
    "same_type<A, B>() -> bool": "Whether the two are one type. It is comptime",
    "ptx(code: str, ...)": "PTX, on CUDA. `$0` names the first operand",
    "native(code: str, ...)": "The target's own code, on CUDA, HIP and OpenCL. `$0` names the first operand",
    "shared_address(place) -> u32": "The address of shared memory, for `ptx`",
    "buffer_address(place) -> u64": "The address of a buffer's element, for `ptx`",
    "tensor_descriptor(tensor, comptime box, comptime swizzle: usize) -> u64": "The address of a TMA descriptor",
}

_POSITIONS = {
    "ABSOLUTE_POS": "This unit's position in the whole grid",
    "UNIT_POS": "This unit's position in its cube",
    "CUBE_POS": "This cube's position in the grid",
    "CUBE_DIM": "The number of units in a cube",
    "CUBE_COUNT": "The number of cubes in the grid",
}
VALUES = {
    f"{'const ' * (name == 'CUBE_DIM')}{name}{axis}: usize": summary + f", along {axis[1:].lower()}" * bool(axis)
    for name, summary in _POSITIONS.items()
    for axis in ("", *ops.AXES)
}
VALUES |= {
    "PLANE_DIM: usize": "The number of units in a plane. It is known only at run time",
    "PLANE_POS: usize": "This plane's position in its cube",
    "UNIT_POS_PLANE: usize": "This unit's position in its plane",
    "POS": "This unit's position in the shape of `#[launch(over = shape)]`, of the shape's type. "
    "In a block kernel, the block's first position",
    "const LINE_SIZE: usize": "The lanes of a `Line<T>`. Each launch picks it",
    "const TARGET: Target": "What the code is compiled for: its name, features and limits",
}

_KINDS = {"signed": "A signed integer", "unsigned": "An unsigned integer", "float": "A float"}
TYPES = {
    name: f"{_KINDS[each.kind]} of {each.bits} bits" if each.kind in _KINDS else "`true` or `false`"
    for name, each in types.SCALARS.items()
}
TYPES |= {
    "usize": "The type of positions, lengths, shapes and strides: 32 bits, or 64 in a launch that needs them",
    "str": "Text. It exists only at compile time",
    "Line<T, const N: usize = LINE_SIZE>": "A short vector. Operators, math and `as` work per lane",
    "Block<T, const R: usize, const C: usize>": "`R` by `C` scalars that a whole cube holds, in a block kernel. "
    "Operators, math and `as` work per element, and `@` is the matrix product",
    "Array<T>": "A flat buffer",
    "Tensor<T>": "A strided buffer, with one index for each axis",
    "Atomic<T>": "A number of 32 or 64 bits in a buffer or in shared memory, which units may update at once",
}
TRAITS = {
    "Float": "`f16`, `bf16`, `f32` and `f64`",
    "Int": "Every integer type",
    "Numeric": "`Float` or `Int`",
    "Scalar": "`Numeric`, `bool` and the 8-bit floats",
    "Tuple": "Every tuple",
    "PartialOrd": "The same as `Numeric`",
    **dict.fromkeys(("Copy", "Clone", "Sized"), "Every type but buffers, tensors and atomics"),
    **dict.fromkeys(("PartialEq", "Eq"), "Every `Copy` type that holds no reference"),
}
ATTRIBUTES = {
    "launch(units = n)": "How many units run. Also `over = shape`, or `cubes = c, cube_dim = d`. "
    "A block kernel has `over = shape, block = sizes`",
    "require(condition)": "Checked on the host before each launch",
    "fast_math": "Allows faster and less accurate floats, here and in the functions that this calls",
    "unroll": "Unrolls a `for` with a constant count",
}
LAUNCH_KEYS = {
    "units = n": "Exactly `n` independent units",
    "over = shape": "One unit for each position of the shape, or with `block`, one cube for each block of it",
    "cubes = c": "How many cubes run, as a number or a tuple of up to three",
    "block = sizes": "Makes it a block kernel, written for a whole cube. One size for each axis of `over`",
    "cube_dim = d": "The units in a cube. Without `cubes` it is a hint. In a block kernel, 0 leaves it to the compiler",
    "stages = n": "A hint for a block kernel: how many rounds of a loop have their loads in flight",
    "cluster = n": "How many consecutive cubes run together",
    "resident = n": "On CUDA, caps a unit's registers so that `n` cubes fit on one processor",
}
TARGET_FIELDS = {
    "name: str": '`"cuda"`, `"hip"`, `"wgsl"` or `"opencl"`',
    "arch: str": 'The architecture, such as `"sm_90a"`',
    "min_plane_dim: usize": "The least that `PLANE_DIM` can be",
    "max_plane_dim: usize": "The most that `PLANE_DIM` can be",
    "max_cube_dim: usize": "The most units in a cube",
    "shared_bytes: usize": "The most shared memory for a cube",
    "line_bytes: usize": "The widest line worth having",
}
LINE_CONSTRUCTORS = {
    "splat(x: T) -> Line<T, N>": "Every lane is x",
    "new(lanes: T, ...) -> Line<T, N>": "One value a lane",
}
BLOCK_CONSTRUCTOR = {"splat(x: T) -> Block<T, R, C>": "Every element is x. A block with an extent of 1 broadcasts"}
_SHAPE = "const R: usize, const C: usize"
BLOCK_ACCESS = {
    f"load<{_SHAPE}>(&self, origin) -> Block<T, R, C>": "The block along the last two axes. Outside is zero",
    f"load_or<{_SHAPE}>(&self, origin, fill: T) -> Block<T, R, C>": "The same as `load`, but outside is `fill`",
    "store(&mut self, block: Block<T, R, C>, origin)": "Writes the block along the last two axes. Outside is dropped",
    "add(&mut self, block: Block<T, R, C>, origin)": "Adds the block to atomics. Outside is dropped",
}
VIEW_METHOD = {"view(&self, layout: impl Layout) -> View": "This memory, seen through the layout"}
GET = {"get(&self, position) -> Option<T>": "The item, or `None` past an edge. It takes what indexing does"}
ITERATOR_METHODS = {
    "step_by(self, step: usize)": "Every `step`th item, from the first",
    "rev(self)": "The items, from the last",
    "enumerate(self)": "Pairs of a position and an item",
    "zip(self, other)": "Pairs of items, until either runs out",
    "skip(self, n: usize)": "All but the first n items",
    "take(self, n: usize)": "The first n items",
    **dict.fromkeys(("copied(self)", "cloned(self)"), "Values in place of references"),
    "sum(self)": "The items added in order",
    "product(self)": "The items multiplied in order",
    "count(self) -> usize": "The number of items",
}
ITERATORS = {
    "iter(&self)": "A reference to each item, for `for`",
    "iter_mut(&mut self)": "A `&mut` to each item, for `for`",
    "into_iter(self)": "Each item, for `for`",
}

_CONTAINER = {
    "len(&self) -> usize": "The number of items. For lines, write `.lines()` or `.elements()`",
    "lines(&self) -> usize": "The innermost extent, counted in lines",
    "elements(&self) -> usize": "The innermost extent, counted in scalars",
    "is_empty(&self) -> bool": "Whether it has no items",
    "read_unchecked(&self, index) -> T": "A read with no check of the range",
    "write_unchecked(&mut self, index, value: T)": "A write with no check of the range",
}
_TENSOR = {
    "rank(&self) -> usize": "The number of axes. It is comptime",
    "shape(&self, axis) -> usize": "The extent of an axis, which may be negative. With no axis, all of them",
    "stride(&self, axis) -> usize": "The stride of an axis, which may be negative",
    "buffer(&self) -> &Array<T>": "The memory behind it",
}
_ATOMIC = {
    "load(&self) -> T": "Its value",
    "store(&mut self, value: T)": "Sets it",
    "swap(&mut self, value: T) -> T": "Sets it, and gives the old value",
    "compare_exchange(&mut self, expected: T, new: T) -> T": "Sets it if it is `expected`, and gives the old value",
} | {
    f"{name}(&mut self, value: T) -> T": f"Applies `{name.removeprefix('fetch_')}`, and gives the old value"
    for name in ops.ATOMICS
    if name.startswith("fetch_")
}
_LINE = {
    "sum(self) -> T": "The sum of the lanes",
    "min(self) -> T": "The smallest lane. With an argument, the smaller in each lane",
    "max(self) -> T": "The largest lane. With an argument, the larger in each lane",
    "all(self) -> bool": "Whether every lane is true",
    "any(self) -> bool": "Whether some lane is true",
    "lanes(self) -> usize": "The number of lanes. It is comptime",
}
_REDUCED = {
    "sum": ("T", "The sum of {}. Narrow floats give an `f32`"),
    "cumsum": ("T", "The running sums along {}. Narrow floats give an `f32`"),
    "min": ("T", "The smallest of {}"),
    "max": ("T", "The largest of {}"),
    "argmin": ("usize", "The position of the first smallest of {}"),
    "argmax": ("usize", "The position of the first largest of {}"),
    "all": ("bool", "Whether all of {} is true"),
    "any": ("bool", "Whether any of {} is true"),
}


def _reduction(name: str, kind: str, axis: int | None) -> tuple[str, str]:
    element, summary = _REDUCED[kind]
    if axis is None:
        ending = ". With an argument, per element" * (name in MATH)
        return f"{name}(self) -> {element}", summary.format("the block") + ending
    shape = "R, C" if kind == "cumsum" else ("1, C", "R, 1")[axis]
    return f"{name}(self) -> Block<{element}, {shape}>", summary.format(("each column", "each row")[axis])


_BLOCK = dict(_reduction(name, *row) for name, row in REDUCTIONS.items()) | {
    "t(self) -> Block<T, C, R>": "The transpose",
    "rows(self) -> usize": "`R`. It is comptime",
    "columns(self) -> usize": "`C`. It is comptime",
    "matmul_tf32(self, other: Block<f32, C, N>) -> Block<f32, R, N>": "As `@`, but the factors may be rounded to TF32",
}


def methods(type_: types.Type) -> dict[str, str]:
    """Those that are built in, less the math that the type does not take."""
    scalar = types.element_or_none(type_)
    taken = [name for name, row in MATH.items() if scalar is None or ops.accepts(row.domain, scalar)]
    math = dict(_operation(name, MATH[name], is_method=True) for name in taken)
    match type_:
        case types.Array() | types.Buffer():
            return _CONTAINER
        case types.Tensor():
            return _CONTAINER | _TENSOR | GET
        case types.Struct() if types.is_std(type_, "View") or types.is_std(type_, "TypedView"):
            return GET
        case types.Atomic():
            return _ATOMIC
        case types.Line():
            return math | _LINE
        case types.Block():
            return math | _BLOCK
        case types.Scalar():
            return math
        case types.Tuple():
            return {"len(&self) -> usize": "The number of items. It is comptime"}
        case types.TARGET:
            return {"has(feature: str) -> bool": "Whether the target has the feature"}
    return {}
