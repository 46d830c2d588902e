"""What a path such as `x`, `shapes::Circle`, `F::MAX` or `Line::<f32, 4>::splat` refers to."""

from __future__ import annotations

import math
from typing import NamedTuple

from cubec.compiler import arithmetic, ops, typed, types
from cubec.compiler.check import declared, impls
from cubec.compiler.check.context import Checker, OpenValueError, Scope
from cubec.compiler.check.inference import Bindings, is_unbound
from cubec.compiler.check.modules import PRELUDE, Definition, Module
from cubec.compiler.errors import CompileError, Span, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import Hole, Known, Type

CUBE_DIMS = ("CUBE_DIM", *(f"CUBE_DIM{axis}" for axis in ops.AXES))
BUILTIN_VALUES = frozenset({*ops.POSITIONS, *CUBE_DIMS, "POS", "LINE_SIZE", "TARGET"})
NATIVE_FUNCTIONS = ("ptx", "native", "shared_address", "buffer_address", "tensor_descriptor")
BLOCK_FUNCTIONS = ("iota", "map")
BUILTIN_FUNCTIONS = frozenset(
    {*ops.FUNCTIONS, *NATIVE_FUNCTIONS, *BLOCK_FUNCTIONS}
    | {"sin_cos", "select", "bitcast", "print", "assert", "static_assert", "size_of", "same_type"}
)
# Names from CUDA, OpenCL and Python that a newcomer may reach for.
_FOREIGN = {
    "float": "f32", "double": "f64", "half": "f16", "int": "i32", "uint": "u32", "threadIdx": "UNIT_POS",
    "blockIdx": "CUBE_POS", "blockDim": "CUBE_DIM", "gridDim": "CUBE_COUNT", "__syncthreads": "sync_cube",
    "barrier": "sync_cube", "True": "true", "False": "false", "ln": "log", "powf": "pow",
}  # fmt: skip
MATH_CONSTANTS = {
    "PI": math.pi, "TAU": math.tau, "E": math.e, "SQRT_2": math.sqrt(2), "FRAC_1_SQRT_2": math.sqrt(0.5),
    "LN_2": 0.6931471805599453, "LN_10": 2.302585092994046, "LOG2_E": 1.4426950408889634,
}  # fmt: skip


# Advice for what Rust has and this language does not.
LEFT_OUT = dict.fromkeys(("from", "into", "try_from", "try_into"), "convert with `as`")
LEFT_OUT |= dict.fromkeys(
    ("map", "and_then", "unwrap_or_else", "map_or"), "there are no closures: use `match` or `for`"
)
LEFT_OUT |= {"default": "`Default` is not derived: write a function that builds the value"}
# What a user of array libraries may look for on a block.
_NOT_ON_BLOCKS = dict.fromkeys(("shape", "len"), "its extents are `.rows()` and `.columns()`")
_NOT_ON_BLOCKS |= dict.fromkeys(("transpose", "trans"), "write `.t()`")
_NOT_ON_BLOCKS |= dict.fromkeys(("zeros", "ones", "full", "new"), "write `Block::<T, rows, columns>::splat(x)`")
_NOT_ON_BLOCKS |= dict.fromkeys(
    ("mean", "row_mean", "column_mean"), "divide a sum by the count of values that are real"
)
_NOT_ON_BLOCKS |= {"matmul": "write `a @ b`", "map": "write `map(f, block)`", "to": "convert with `as`"}

_RUST_NAMES = {
    "ln": "log", "ln_1p": "log1p", "exp_m1": "expm1", "powf": "pow", "mul_add": "fma", "is_infinite": "is_inf",
    "round_ties_even": "round", "wrapping_add": "add", "wrapping_sub": "sub", "wrapping_mul": "mul",
}  # fmt: skip
# The rows that are methods of scalars and lines.
MATH = {name: row for name, row in ops.FUNCTIONS.items() if row.effect == "pure"}
MATH |= {name: ops.OPERATIONS[ours] for name, ours in _RUST_NAMES.items()} | {"sin_cos": ops.SIN_COS}
# Programs often give floats these methods themselves, so a user's impl comes before them.
OVERRIDABLE = frozenset({"log10", "cbrt", "sin_cos", "asinh", "acosh", "atanh", "erfc", "lgamma", "sigmoid"})


class Builtin(NamedTuple):
    segment: tree.Segment
    # The type before it, in `Line::splat` or `f32::max`.
    owner: Type | None = None


class VariantOf(NamedTuple):
    enum: types.Enum
    variant: int


class TraitMethod(NamedTuple):
    """`Shape::area`, whose first argument picks the impl."""

    trait: Definition
    segment: tree.Segment


# A built-in trait is its name.
Trait = Definition | str
Entity = typed.Variable | Known | Type | impls.Bound | Builtin | VariantOf | Trait | TraitMethod | Module


def resolve(checker: Checker, scope: Scope, path: tree.Path, as_type: bool = False, defaults: bool = False) -> Entity:
    first, *rest = path.segments
    if first.name == "std" and rest:
        entity: Entity = checker.program.library_at(rest)
    elif (local := scope.find(first.name, skip_variables=as_type or bool(rest))) is not None:
        refuse_arguments(first)
        entity = local
    elif found := checker.program.find(scope.module, first.name):
        entity = _item(checker, scope, found, first, defaults)
    else:
        entity = _builtin(checker, scope, first, as_type or bool(rest))
    for segment in rest:
        if isinstance(entity, Definition) and segment is rest[-1]:
            if segment.name not in entity.members:
                message = f"the trait `{entity.name}` has no `{segment.name}`"
                raise CompileError(message, segment.span, did_you_mean(segment.name, entity.members))
            if getattr(entity.members[segment.name].item, "has_receiver", False):
                return TraitMethod(entity, segment)
        if isinstance(entity, Module):
            entity = _item(checker, scope, checker.program.exported(entity, segment), segment, defaults)
        elif isinstance(entity, Type):
            entity = _associated(checker, scope, entity, segment)
        else:
            hint = "name a type that implements the trait instead" if isinstance(entity, Trait) else None
            raise CompileError(f"cannot look up `{segment.name}` here: this is no type or module", path.span, hint)
    return entity


def associated_type(checker: Checker, owner: Type, name: tree.Segment, scope: Scope | None = None) -> Type:
    entity = _associated(checker, scope or Scope(checker.program.root), owner, name)
    if not isinstance(entity, Type):
        raise CompileError(f"`{name.name}` is not a type", name.span)
    return entity


def refuse_arguments(segment: tree.Segment) -> None:
    if segment.arguments:
        raise CompileError(f"`{segment.name}` takes no generic arguments", segment.span)


def _item(
    checker: Checker, scope: Scope, found: Definition | Module | impls.Bound, name: tree.Segment, defaults: bool = False
) -> Entity:
    if isinstance(found, Module):
        return found
    definition, outer = (found, {}) if isinstance(found, Definition) else found
    if isinstance(definition.item, tree.Trait):
        return definition
    if isinstance(definition.item, tree.Variant):
        assert definition.owner
        enum = _item(checker, scope, definition.owner, name)
        assert isinstance(enum, types.Enum)
        return VariantOf(enum, list(definition.owner.members).index(definition.name))
    bindings = declared.explicit_arguments(checker, scope, definition, name.arguments, outer, name.span, defaults)
    if isinstance(definition.item, tree.Function):
        return impls.Bound(definition, bindings)
    if isinstance(definition.item, tree.Const):
        return named_constant(checker, definition, bindings, name.span)
    return declared.instantiate(checker, definition, bindings, name.span)


def _builtin(checker: Checker, scope: Scope, segment: tree.Segment, as_type: bool) -> Entity:
    name = segment.name
    if name in declared.CONTAINERS:
        return declared.container(checker, scope, segment)
    if name in BUILTIN_FUNCTIONS or name in BUILTIN_VALUES:
        return Builtin(segment)
    if name in ("Some", "None"):
        return _item(checker, scope, checker.program.library_item("option", "Option").members[name], segment)
    if name in impls.BUILTIN_TRAITS:
        return name
    if name in declared.TYPE_NAMES:
        refuse_arguments(segment)
        return checker.usize if name == "usize" else types.TEXT if name == "str" else types.SCALARS[name]
    known = [*scope.visible(), *checker.program.names(scope.module), *PRELUDE]
    known += (
        [*declared.TYPE_NAMES, *impls.BUILTIN_TRAITS]
        if as_type
        else [*BUILTIN_FUNCTIONS, *BUILTIN_VALUES, "Some", "None"]
    )
    hint = did_you_mean(_FOREIGN.get(name, name), [*known, "true", "false", *declared.TYPE_NAMES * (name in _FOREIGN)])
    hint = (name not in _FOREIGN and len(name) > 3 and impls.where_in_library(name)) or hint
    if isinstance(own := scope.find("Self"), types.Struct) and name in own.names:
        hint = f"did you mean `self.{name}`?"
    raise CompileError(f"cannot find {'the type ' if as_type else ''}`{name}`", segment.span, hint)


def scalar_constants(scalar: types.Scalar) -> dict[str, Known]:
    values: dict[str, float] = {}
    if scalar.is_integer:
        values = {"MIN": scalar.lowest, "MAX": scalar.highest}
    elif scalar.is_float:
        values = {"MIN": -scalar.largest_finite, "MAX": scalar.largest_finite, "NAN": math.nan}
        values |= {"EPSILON": 2.0**-scalar.mantissa_bits, "MIN_POSITIVE": 2.0 ** (1 - scalar.exponent_bias)}
        values |= {} if scalar is types.E4M3 else {"INFINITY": math.inf, "NEG_INFINITY": -math.inf}
    return {name: Known(scalar, value) for name, value in values.items()} | {"BITS": Known(types.U32, scalar.bits)}


def _associated(checker: Checker, scope: Scope, owner: Type, segment: tree.Segment) -> Entity:
    name = segment.name
    if isinstance(owner, Hole | types.Opaque):
        if name.isupper():
            raise OpenValueError(f"`{owner}::{name}` is not known here", segment.span)
        return Hole()
    own: dict[str, Known | Builtin | VariantOf] = {}
    if isinstance(owner, types.Enum):
        own |= {variant.name: VariantOf(owner, position) for position, variant in enumerate(owner.variants)}
    elif isinstance(owner, types.Scalar):
        own |= scalar_constants(owner)
    elif isinstance(owner, types.Line):
        own |= {constructor: Builtin(segment, owner) for constructor in ("splat", "new")}
    elif isinstance(owner, types.Block):
        own["splat"] = Builtin(segment, owner)
    if name in own and not impls.assumed(scope, owner, name):
        refuse_arguments(segment)
        return own[name]
    if member := impls.find_member(checker, scope, owner, segment):
        if isinstance(member.definition.item, tree.Const) and is_unbound(owner):
            raise OpenValueError(f"`{owner}::{name}` needs the type's generic arguments", segment.span)
        return _item(checker, scope, member, segment)
    if types.scalar_or_none(owner) and name in MATH:
        return Builtin(segment, owner)
    if isinstance(owner, types.Scalar) and owner.is_float and name in MATH_CONSTANTS:
        return Known(owner, arithmetic.round_to(owner, MATH_CONSTANTS[name]))
    if isinstance(owner, types.Scalar) and (method := in_library(checker, owner).get(name)):
        return impls.Bound(method, {method.item.generics[0].name: owner})
    names = [*own, *impls.member_names(checker, owner, segment.span)]
    if is_unbound(owner) and name[0].isupper() and (name in names or not isinstance(owner, types.Enum)):
        return Hole()
    hint = left_out(owner, name) or did_you_mean(name, names)
    raise CompileError(f"`{owner}` has no `{name}`", segment.span, hint)


def left_out(owner: Type, name: str) -> str | None:
    """What to write in place of a member that other languages have."""
    return (_NOT_ON_BLOCKS.get(name) if isinstance(owner, types.Block) else None) or LEFT_OUT.get(name)


def shape_of(entity: VariantOf | types.Struct) -> tuple[str, tuple[str, ...], tuple[Type, ...]]:
    """The name, and the fields' names and types."""
    if isinstance(entity, types.Struct):
        return entity.declaration.name, entity.names, entity.items
    return entity.enum.variants[entity.variant][:3]


def named_constant(checker: Checker, definition: Definition, bindings: Bindings, span: Span) -> Known:
    item = definition.item
    assert isinstance(item, tree.Const)
    scope = declared.item_scope(checker, definition, bindings)
    key = definition, tuple(bindings.items())
    return checker.once(key, item.name, span, lambda: checker.declared_constant(scope, item))


def written_type(checker: Checker, scope: Scope, written: tree.Node) -> Type:
    match written:
        case tree.Path(span=span):
            entity = Hole() if written.name == "_" else resolve(checker, scope, written, as_type=True, defaults=True)
            if not isinstance(entity, Type):
                hint = f"write `impl {span.text}`, or bound a generic by it" if isinstance(entity, Trait) else None
                raise CompileError(f"`{span.text}` is not a type", span, hint)
            return entity
        case tree.ReferenceType():
            target = declared.resolve(checker, scope, written.target)
            if target is types.TEXT:
                return target
            return types.Reference(target.target if isinstance(target, types.Reference) else target, written.mutable)
        case tree.TupleType():
            return types.Tuple(tuple([declared.stored_type(checker, scope, item) for item in written.items]))
        case tree.OpaqueType(bound=bound):
            impls.resolve_trait(checker, scope, bound)
            return types.Opaque(bound.span.text, lambda actual: impls.admits(checker, scope, actual, bound))
        case tree.ArrayType():
            element = declared.resolve(checker, scope, written.element)
            if written.length is None:
                return types.Buffer(element)
            return declared.array_of(element, declared.size(checker, scope, written.length), written.span)
    raise CompileError("expected a type", written.span)


def in_library(checker: Checker, subject: Type) -> dict[str, Definition]:
    """Rust's methods for built-in types. As plain functions they come after every impl, and load only when needed."""
    if isinstance(subject, types.Scalar) and ops.accepts("number", subject):
        module = "float" if subject.is_float else "integer"
    elif isinstance(subject, types.Array | types.Buffer):
        module = "slice"
    else:
        return {}
    return {name: each for name, each in checker.program.library(module).definitions.items() if each.item.public}
