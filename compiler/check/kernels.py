"""A kernel's signature and launch attributes, and the typed AST of one specialisation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple

from cubec.compiler import limits, records, typed, types
from cubec.compiler.check import calls, comptime, declared, expressions, impls, operators, places, views, wrapping
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.context import OPEN_LINE_SIZE, Body, Checker, Scope
from cubec.compiler.check.inference import Bindings
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.check.widening import in_two_passes
from cubec.compiler.errors import CompileError, Span, UnsupportedConstructError, counted, did_you_mean
from cubec.compiler.specialisation import NARROW_EXTENT, Specialisation
from cubec.compiler.syntax import tree
from cubec.compiler.syntax.walk import walk
from cubec.compiler.targets import Target

Mode = Literal["units", "over", "cubes"]
_MODES: tuple[Mode, ...] = ("units", "over", "cubes")
_TUNING = ("cluster", "resident")
LAUNCH_KEYS = (*_MODES, "block", "cube_dim", "stages", *_TUNING)
_LARGEST_CLUSTER = 8


class CubeSizeError(UnsupportedConstructError):
    """A cube is past a target's limit."""


class Launch(NamedTuple):
    mode: Mode
    extent: tree.Expression
    cube_dim: tree.Expression | None
    # Those of `_TUNING` that are given.
    tuning: dict[str, tree.Expression]
    # Of a block kernel.
    block: tree.Expression | None = None
    stages: tree.Expression | None = None


def function_of(kernel: Definition) -> tree.Function:
    assert isinstance(kernel.item, tree.Function)
    return kernel.item


def launch_of(kernel: Definition) -> Launch | None:
    attributes = [attribute for attribute in kernel.item.attributes if attribute.name == "launch"]
    if not attributes:
        return None
    attribute = attributes[-1]
    if len(attributes) > 1:
        raise CompileError("a kernel has one `#[launch]`", attribute.span)
    given = dict(attribute.arguments)
    for name, value in attribute.arguments:
        if name and name not in LAUNCH_KEYS:
            raise CompileError(f"`#[launch]` has no `{name}`", value.span, did_you_mean(name, LAUNCH_KEYS))
    tuning = {name: given[name] for name in _TUNING if name in given and "cubes" in given}
    if len(given) == len(attribute.arguments) and set(given) - {"cube_dim", "stages"} == {"over", "block"}:
        return Launch("over", given["over"], given.get("cube_dim"), {}, given["block"], given.get("stages"))
    for mode in _MODES:
        has_dim = mode == "cubes" or "cube_dim" in given
        if len(given) == len(attribute.arguments) and set(given) == {mode, *["cube_dim"] * has_dim, *tuning}:
            return Launch(mode, given[mode], given.get("cube_dim"), tuning)
    hint = "write `units = n`, or `over = shape`, or `cubes = c, cube_dim = d`"
    if "block" in given or "stages" in given:
        hint = "a block kernel has `over = shape, block = sizes`, and perhaps `cube_dim` and `stages`"
    raise CompileError("this `#[launch]` does not describe a launch", attribute.span, hint)


def arguments_read(kernel: Definition, parameter: tree.Parameter) -> list[tree.Parameter]:
    """The run-time parameters that its default names. With none, the default is a plain constant."""
    nodes = list(walk(parameter.default))
    callees = [node.callee for node in nodes if isinstance(node, tree.Call)]
    names = {node.name for node in nodes if isinstance(node, tree.Path) and node not in callees}
    return [each for each in function_of(kernel).parameters if not each.comptime and each.name in names]


def parameter_type(checker: Checker, kernel: Definition, parameter: tree.Parameter, bindings: Bindings) -> types.Type:
    """With holes for the generics that `bindings` lacks."""
    type_ = declared.stored_type(checker, declared.item_scope(checker, kernel, bindings), parameter.type)
    if not isinstance(parameter.pattern, tree.NamePattern) or parameter.name == "_":
        raise CompileError("a kernel's parameter needs a plain name", parameter.pattern.span)
    if type_.holds_block:
        hint = "pass a tensor, and `load` the block from it"
        raise CompileError("a block cannot be passed to a kernel", parameter.type.span, hint)
    if parameter.comptime and type_.holds_reference:
        raise CompileError("a `comptime` parameter cannot hold a reference", parameter.type.span)
    if not parameter.comptime:
        _check_passable(type_, parameter.type.span)
    return type_


def _check_passable(type_: types.Type, span: Span, in_view: bool = False) -> None:
    match type_:
        case types.Reference(types.Buffer(element) | types.Tensor(element)):
            check_stored(element, span)
        case types.Reference(target) if views.is_handle(target):
            for part in target.parts:
                _check_passable(part, span, in_view=True)
        case types.Struct() if views.is_handle(type_) and not type_.holds_reference and not in_view:
            raise CompileError(f"a kernel takes `{type_}` by reference", span, f"write `&{type_}` or `&mut {type_}`")
        case types.Reference(target, mutable=True) if not _may_hold_buffers(target):
            raise CompileError(f"a kernel cannot give `{target}` back", span, "pass an array of one element")
        case types.Atomic() | types.Special():
            raise CompileError(f"`{type_}` cannot be passed to a kernel at run time", span)
        case _:
            for part in type_.parts:
                _check_passable(part, span)


def check_stored(element: types.Type, span: Span) -> None:
    part = records.unstorable(types.lane_type(element))
    within = f", in `{element}`" * records.is_record(element)
    if part in types.USIZE.values():
        raise CompileError(f"a buffer cannot hold `usize`, whose width varies{within}", span, "use `u32` or `u64`")
    if part and not part.value_count:
        raise CompileError(f"a buffer cannot hold `{part}`, which is empty", span)
    if part:
        hints = {types.Line: "use an array, `[T; N]`", types.Enum: "store a number in its place"}
        raise CompileError(f"a buffer cannot hold `{part}`{within}", span, hints.get(type(part)))


def _may_hold_buffers(type_: types.Type) -> bool:
    return any(isinstance(part, types.Reference | types.Hole | types.Opaque) for part in type_.walk())


def validate(checker: Checker, kernel: Definition) -> None:
    """Checks what needs no arguments."""
    item = function_of(kernel)
    if item.result:
        raise CompileError("a kernel has no result", item.result.span, "write it to a `&mut` buffer")
    launch_of(kernel)
    for parameter in item.parameters:
        parameter_type(checker, kernel, parameter, {})
    for generic in item.generics:
        for bound in generic.bounds:
            impls.resolve_trait(checker, Scope(kernel.module), bound)


def check_kernel(program: Program, target: Target, wanted: Specialisation) -> typed.Kernel:
    checker = TypeChecker(program, target, wanted.line_size, types.USIZE[wanted.index_bits])
    definition = program.kernels[wanted.kernel]
    item = function_of(definition)
    bindings = concrete_bindings(checker, wanted.bindings)
    given = tuple(concrete_type(checker, type_) for type_ in wanted.parameters)
    written = [parameter for parameter in item.parameters if not parameter.comptime]
    for parameter in item.parameters:
        if parameter.comptime and parameter.name not in bindings:
            scope = declared.item_scope(checker, definition, bindings)
            bindings[parameter.name] = calls.default_value(checker, scope, parameter)
    for parameter, type_ in zip(written, given, strict=True):
        # Sizes that depend on the launch could not be compared before.
        stand_in = typed.Block(type_, parameter.type.span, ())
        expressions.coerce(stand_in, parameter_type(checker, definition, parameter, bindings))
        _check_passable(type_, parameter.type.span)

    # The attributes see the parameters through variables of their own, since they decide what the body is checked with.
    checker.level = "units"
    host = declared.item_scope(checker, definition, bindings).child()
    variables = [
        typed.Variable(each.name, type_, False, each.pattern.span) for each, type_ in zip(written, given, strict=True)
    ]
    host.names.update({variable.name: variable for variable in variables})
    launch = launch_of(definition)
    mode, counts, cube_dim = _geometry(checker, host, launch, wanted, item.span)
    tuning: dict[str, Any] = {
        name: _tuned(checker, host, name, value) for name, value in (launch.tuning if launch else {}).items()
    }
    requirements = tuple(_requirements(checker, host, item))
    if wanted.requires_defaults:
        computed = (each for each in item.parameters if each.comptime and arguments_read(definition, each))
        requirements += tuple(_equals_default(checker, host, each) for each in computed)
    block: tuple[int, ...] = ()
    if launch and launch.block:
        block = _block_sizes(checker, host, launch.block, len(counts))
        tuning, checker.level = _hints(checker, host, launch, wanted), "blocks"
    elif mode != "cubes" and (wanted.cube_dim or (launch and launch.mode != "cubes" and launch.cube_dim)):
        tuning["hinted_units"] = prod(cube_dim)
    function = calls.specialise(checker, definition, bindings, given, item.span)
    kernel = typed.Kernel(function, tuple(variables), mode, counts, cube_dim, requirements, block=block, **tuning)
    return wrapping.watched(kernel, item.attributes)


def _constants(checker: Checker, scope: Scope, written: tree.Expression, most: int) -> list[int]:
    parts = in_two_passes(checker, scope, lambda body: _integers(body, written, most))
    return [comptime.evaluate(checker, part).value for part in parts]


def _block_sizes(checker: Checker, scope: Scope, written: tree.Expression, rank: int) -> tuple[int, ...]:
    sizes = _constants(checker, scope, written, limits.TENSOR_RANK)
    if len(sizes) != rank:
        message = f"`over` has rank {rank}, but `block` has {counted(len(sizes), 'size')}"
        raise places.RankError(message, written.span, "give one size for each axis")
    for size in sizes:
        if not 1 <= size <= NARROW_EXTENT:
            raise CompileError(f"each size of `block` is from 1 to {NARROW_EXTENT:,}, not {size}", written.span)
    return tuple(sizes)


def _hints(checker: Checker, scope: Scope, launch: Launch, wanted: Specialisation) -> dict[str, int]:
    def number(written: tree.Expression | None, most: int) -> int:
        parts = _constants(checker, scope, written, most) if written else [0]
        if written and min(parts) < 0:
            raise CompileError("a hint cannot be negative", written.span, "0 leaves it to the compiler")
        return prod(parts)

    units = prod(wanted.cube_dim) if wanted.cube_dim else number(launch.cube_dim, 3)
    return {"hinted_units": units, "hinted_stages": wanted.stages or number(launch.stages, 1)}


def _tuned(checker: Checker, scope: Scope, name: str, written: tree.Expression) -> int:
    number, target = int(expressions.constant(checker, scope, written, checker.usize).value), checker.target
    if name == "cluster" and not 1 <= number <= _LARGEST_CLUSTER:
        raise CompileError(f"a cluster has 1 to {_LARGEST_CLUSTER} cubes, not {number}", written.span)
    if name == "cluster" and number > 1 and "clusters" not in target.features:
        raise UnsupportedConstructError(f"this {target.name} target has no clusters", written.span)
    if name == "resident" and number > 32:
        raise CompileError(f"at most 32 cubes are resident on a processor, not {number}", written.span)
    return number


def concrete_bindings(checker: Checker, bindings: Iterable[tuple[str, types.Type | types.Known]]) -> Bindings:
    return {name: _sized(checker, types.rebuild_argument(it, partial(_concrete, checker))) for name, it in bindings}


def concrete_type(checker: Checker, type_: types.Type) -> types.Type:
    return types.rebuild(type_, partial(_concrete, checker))


def _concrete(checker: Checker, part: types.Type) -> types.Type:
    """Signatures are read before the launch has picked LINE_SIZE and the width of `usize`."""
    match part:
        case types.Line():
            return replace(part, lanes=_sized(checker, part.lanes))
        case types.Array():
            return replace(part, length=_sized(checker, part.length))
        case types.Nominal():
            return replace(part, arguments=tuple(_sized(checker, each) for each in part.arguments))
    return checker.usize if part is types.USIZE[32] else part


def _sized(checker: Checker, value: Any) -> Any:
    if isinstance(value, types.Known):
        return types.Known(value.type, _sized(checker, value.value))
    # An open size is the integer 1 underneath, so Python finds `True` and `1.0` equal to it.
    return checker.line_size if isinstance(value, types.OpenSize) and value == OPEN_LINE_SIZE else value


def _geometry(
    checker: Checker, scope: Scope, launch: Launch | None, wanted: Specialisation, span: Span
) -> tuple[Mode, tuple[typed.Expression, ...], tuple[int, int, int]]:
    target = checker.target
    mode: Mode = launch.mode if launch else "cubes"
    if wanted.caller_mode:
        mode = "units" if wanted.caller_mode == "units" else "cubes"
    cube_dim = wanted.cube_dim or (target.default_cube_dim, 1, 1)
    if launch and launch.block:
        if wanted.caller_mode:
            raise CompileError("a block kernel takes neither `units` nor `cubes` from its caller", launch.block.span)
        cube_dim = 1, 1, 1
    elif launch and launch.cube_dim and (mode == "cubes" or launch.mode != "cubes") and not wanted.cube_dim:
        span = launch.cube_dim.span
        x, y, z, *_ = *_constants(checker, scope, launch.cube_dim, 3), 1, 1
        cube_dim = x, y, z
        if min(cube_dim) < 1:
            raise CompileError("a cube needs at least one unit on each axis", span)
        cube_dim = cube_dim if mode == "cubes" else _within(cube_dim, target.max_cube_dim)
    if prod(cube_dim) > target.max_cube_dim:
        message = f"a cube of {prod(cube_dim)} units is past this {target.name} target's limit of {target.max_cube_dim}"
        raise CubeSizeError(message, span)
    checker.cube_dim = cube_dim
    # A type such as `[f32; CUBE_DIM]` has had an open size until now.
    checker.memo = {key: known for key, known in checker.memo.items() if not isinstance(known, types.Type)}
    if launch is None or wanted.caller_mode:
        return mode, (), cube_dim
    most = {"units": 1, "cubes": 3, "over": 16}[mode]
    counts = in_two_passes(checker, scope, lambda body: _integers(body, launch.extent, most))
    if mode == "over":
        checker.position_type = in_two_passes(checker, scope, lambda body: _counted(body, launch.extent)).type
    return mode, counts, cube_dim


def _within(hint: tuple[int, int, int], most: int) -> tuple[int, int, int]:
    """A hint that is past the target's limit keeps as much of its rows as it can."""
    x = min(hint[0], most)
    y = min(hint[1], most // x)
    return x, y, min(hint[2], most // (x * y))


def _counted(body: Body, written: tree.Expression) -> typed.Expression:
    count = len(written.items) if isinstance(written, tree.TupleLiteral) else 0
    return expressions.operand(body, written, types.Tuple((body.usize,) * count) if count else body.usize)


def _integers(body: Body, written: tree.Expression, most: int) -> tuple[typed.Expression, ...]:
    value = _counted(body, written)
    parts = places.fields(value) if isinstance(value.type, types.Tuple) else [value]
    if isinstance(value, typed.Aggregate) and isinstance(value.type, types.Tuple):
        parts = list(value.items)
    if len(parts) > most or not all(isinstance(part.type, types.Scalar) and part.type.is_integer for part in parts):
        wanted = "an integer" if most == 1 else f"an integer, or a tuple of up to {most}"
        raise CompileError(f"expected {wanted}, found `{value.type}`", value.span)
    return tuple(parts) or (typed.Constant(body.usize, value.span, 1),)


def _requirements(checker: Checker, scope: Scope, item: tree.Function) -> Iterator[typed.Requirement]:
    for attribute in item.attributes:
        if attribute.name != "require":
            continue
        if len(attribute.arguments) not in (1, 2) or any(name for name, _ in attribute.arguments):
            raise CompileError("`#[require]` takes a condition, and perhaps a reason", attribute.span)
        written, *reason = (value for _, value in attribute.arguments)
        condition = in_two_passes(checker, scope, partial(operators.condition, written=written))
        why = expressions.constant(checker, scope, reason[0], types.TEXT).value if reason else ""
        terms = {term.span.text: term for term in _terms(written)}.values()
        values = [in_two_passes(checker, scope, partial(expressions.check, written=term)) for term in terms]
        quoted = tuple(value for value in values if _is_printable(value.type))
        yield typed.Requirement(condition, " ".join(written.span.text.split()), why, quoted)


def _equals_default(checker: Checker, scope: Scope, parameter: tree.Parameter) -> typed.Requirement:
    written, span = parameter.default, parameter.pattern.span
    assert written
    name = tree.Path(span, (tree.Segment(parameter.name, span),))
    given = in_two_passes(checker, scope, partial(expressions.check, written=name))
    default = in_two_passes(checker, scope, lambda body: expressions.of_type(body, written, given.type))
    condition = in_two_passes(checker, scope, lambda body: operators.equal(body, default, given, written.span))
    text = " ".join(written.span.text.split())
    text = f"{parameter.name} == ({text})" if isinstance(written, tree.Binary) else f"{parameter.name} == {text}"
    quoted = (given, default) if _is_printable(given.type) else ()
    return typed.Requirement(condition, text, "it was exported for one value", quoted)


def _terms(written: tree.Expression) -> Iterator[tree.Expression]:
    """The named values and the calls that a condition combines."""
    match written:
        case tree.Binary():
            yield from _terms(written.left)
            yield from _terms(written.right)
        case tree.Unary() | tree.Cast():
            yield from _terms(written.operand)
        case tree.Call(callee=tree.Path()):
            for argument in written.arguments:
                yield from _terms(argument)
        case tree.Path(name=str(name)) if name != "None":
            yield written
        case tree.Call() | tree.Member() | tree.Index():
            yield written


def _is_printable(type_: types.Type) -> bool:
    return all(isinstance(part, types.Scalar) for part in (type_.items if isinstance(type_, types.Tuple) else [type_]))
