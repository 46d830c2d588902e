"""Python values against the language's types: what each says about generics, and what it is passed as."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubec.compiler import arithmetic, limits, records, specialisation, types
from cubec.compiler.errors import LaunchError, did_you_mean
from cubec.compiler.host import tma
from cubec.compiler.host.arrays import Buffer
from cubec.compiler.host.evaluate import range_of
from cubec.compiler.host.symbols import Symbol, pinned, resolved
from cubec.runtime.arguments import structured, views
from cubec.runtime.arguments.values import Record, Size, as_struct
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.libraries import any_region_of
from cubec.runtime.arrays.memory import Region
from cubec.runtime.parameters import shown

_PLAIN = (bool, int, float, str, type(None))


# In the order of `specialisation.leaves`.
Leaves = list[Buffer[Region] | tuple[types.Scalar, Any]]


def adapt(value: Any, name: str, stream: int | None, depth: int = 0) -> tuple[Any, Any]:
    """The value with its arrays as regions, and a key that holds whatever can decide its type."""
    if type(value := as_struct(value)) in _PLAIN or isinstance(value, np.generic | int | float):
        return value, value.__class__
    if depth > limits.TYPE_DEPTH:
        raise LaunchError(f"`{name}` nests too deeply")
    if isinstance(value, Record | tuple | list):
        names, items = (value._names, value._items) if isinstance(value, Record) else (range(len(value)), value)
        labels = [_part_name(name, part, value) for part in names]
        parts = [adapt(item, label, stream, depth + 1) for label, item in zip(labels, items, strict=True)]
        adapted, keys = tuple([item for item, _ in parts]), tuple([key for _, key in parts])
        if not isinstance(value, Record):
            return adapted, keys
        constants = value._constants
        if isinstance(value, views.TensorMap):
            for fact, stores in ("loadable", False), ("storable", True):
                constants += ((fact, not tma.why_undescribed(adapted[0], value.box, stores)),)
        key = value._definition, value._variant, keys, constants
        return value._replace(_items=adapted, _constants=constants), key
    if region := any_region_of(value, name, stream):
        return region, (region.dtype, len(region.shape))
    return value, type(value)


def _part_name(name: str, part: object, whole: Any) -> str:
    """To the caller, the layers of a view are one argument."""
    return name if isinstance(whole, views.View) and part in ("source", "tensor") else f"{name}.{part}"


def described(value: Any) -> str:
    if isinstance(value, Region):
        return f"an array of {value.dtype}"
    if isinstance(value, views.View):
        return "a tensor map" if isinstance(value, views.TensorMap) else "a view"
    if isinstance(value, Record):
        return f"a `{value._definition.name}`"
    if isinstance(value, tuple):
        return f"a sequence of {len(value)}"
    return shown(value)


def refusal(name: str, type_: types.Type, value: Any, advice: str | None = None) -> LaunchError:
    return LaunchError(f"`{name}` must be `{type_}`, not {described(value)}" + (f"; {advice}" if advice else ""))


def natural_type(value: Any) -> types.Scalar | None:
    """The type of a number that nothing else gives one."""
    if isinstance(value, np.generic):
        return dtypes.from_library(np.dtype(value.__class__))
    kinds = (bool, types.BOOL), (Size, types.USIZE[32]), (int, types.I32), (float, types.F32)
    return next((scalar for kind, scalar in kinds if isinstance(value, kind)), None)


def number(name: str, scalar: types.Scalar, value: Any) -> Any:
    given = natural_type(value)
    if given is None or (given is types.BOOL) != (scalar is types.BOOL) or (given.is_float and not scalar.is_float):
        raise refusal(name, scalar, value)
    if scalar is types.BOOL:
        return bool(value)
    if type(symbol := resolved(value)) is Symbol:
        # Packing rounds it to a float. A larger integer could be rounded twice.
        most = min(scalar.largest_finite, math.inf if given.is_float else 2**53) if scalar.is_float else 0
        lowest, highest = (-most, most) if scalar.is_float else range_of(scalar)
        if (lowest <= symbol) & (symbol <= highest):
            return symbol
    exact = float(value) if given.is_float else int(value)
    if scalar.is_float:
        rounded = arithmetic.round_to(scalar, exact, saturate=False)
        if not math.isinf(rounded) or (abs(exact) == math.inf and scalar is not types.E4M3):
            return rounded
    elif (ends := range_of(scalar))[0] <= exact <= ends[1]:
        return exact
    raise LaunchError(f"`{name}`: {described(value)} does not fit in `{scalar}`")


def parts(name: str, type_: types.Type, value: Any) -> tuple[int, list[tuple[str, types.Type, Any]]]:
    """The variant of an aggregate, and the name, the type and the value of each of its items."""
    if isinstance(type_, types.Enum) and type_.is_option:
        return (0, []) if value is None else (1, [(name, type_.parts[0], value)])
    if types.is_std(type_, "View") or types.is_std(type_, "TypedView"):
        return 0, [(name, type_.parts[0], value)]
    if types.is_std(type_, "Complex") and not isinstance(value, Record):
        if natural_type(value) in (None, types.BOOL):
            raise refusal(name, type_, value, "pass a complex number")
        return 0, [(name, type_.parts[0], value), (name, type_.parts[1], 0.0)]
    is_in_order = types.is_sequence(type_) and not isinstance(value, Record)
    if isinstance(type_, types.Struct | types.Enum) and not is_in_order:
        variant = _variant(name, type_, value)
        names, items = (type_.names, type_.items) if isinstance(type_, types.Struct) else type_.variants[variant][1:3]
        given = value._items if isinstance(value, Record) else ()
        if names != (value._names if isinstance(value, Record) else ()):
            raise refusal(name, type_, value, f"its fields are {', '.join(names) or 'none'}")
        return variant, list(zip([_part_name(name, field, value) for field in names], items, given, strict=True))
    if isinstance(value, Region) and value.shape and value.contents is not None:
        value = tuple(adapt(row, name, None)[0] for row in value.contents)
    if is_in_order and isinstance(value, tuple) and len(value) == type_.value_count > (count := len(type_.parts)):
        # A matrix may be flat, row after row.
        value = tuple(value[at : at + count] for at in range(0, len(value), count))
    if isinstance(type_, types.Array | types.Line) and isinstance(value, tuple):
        is_open = isinstance(type_.length, types.OpenSize) and type_.length.name != "LINE_SIZE"
        items = (type_.element,) * (len(value) if is_open else type_.length)
    else:
        items = type_.parts
    if not isinstance(value, tuple) or len(value) != len(items):
        raise refusal(name, type_, value)
    return 0, [(f"{name}[{at}]", item, value[at]) for at, item in enumerate(items)]


def _variant(name: str, type_: types.Struct | types.Enum, value: Any) -> int:
    names = [variant.name for variant in type_.variants] if isinstance(type_, types.Enum) else []
    if not isinstance(value, Record) or value._definition.name != type_.declaration.name:
        raise refusal(name, type_, value, f"make it with the module's `{type_.declaration.name}`")
    if value._variant is None and not names:
        return 0
    # By name, since the value may come from another load of the file.
    theirs = value._variant_name
    if theirs not in names:
        raise refusal(name, type_, value, did_you_mean(theirs, names))
    return names.index(theirs)


def constant(name: str, type_: types.Type, value: Any) -> Any:
    """A comptime value, in the compiler's form."""
    if isinstance(type_, types.Scalar):
        return number(name, type_, pinned(number(name, type_, value)))
    if isinstance(type_, types.Special):
        if not isinstance(value, str) or type_ is not types.TEXT:
            raise refusal(name, type_, value)
        return value
    variant, items = parts(name, type_, value)
    values = tuple([constant(*item) for item in items])
    return types.Choice(variant, values) if isinstance(type_, types.Enum) else values


def flatten(name: str, type_: types.Type, value: Any) -> Leaves:
    match type_:
        case types.Scalar():
            return [(type_, number(name, type_, value))]
        case types.Reference(types.Buffer() | types.Tensor()):
            holds_records = records.is_record(type_.target.parts[0])
            return [structured.buffer(name, value, type_) if holds_records else Buffer(name, value, type_)]
        case types.Reference():
            return flatten(name, type_.target, value)
    chosen, items = parts(name, type_, value)
    if types.is_std(type_, "Layered"):
        below, fields = (flatten(*item) for item in items)
        layer = type_.parts[1], tuple(leaf[1] for leaf in fields if not isinstance(leaf, Buffer))
        below = [leaf._replace(layouts=(*leaf.layouts, layer)) if isinstance(leaf, Buffer) else leaf for leaf in below]
        return below + fields
    leaves = [leaf for item in items for leaf in flatten(*item)]
    if types.is_std(type_, "Tile"):
        labels = value._facts["labels"]
        return [leaf._replace(name=name, labels=labels) if isinstance(leaf, Buffer) else leaf for leaf in leaves]
    if isinstance(type_, types.Enum) and not type_.holds_reference:
        return [(types.U32, chosen), *_zeros(type_.variants[:chosen]), *leaves, *_zeros(type_.variants[chosen + 1 :])]
    return leaves


def _zeros(variants: tuple[types.Variant, ...]) -> Leaves:
    """For the fields of the variants that were not passed."""
    fields = types.Tuple(tuple(item for variant in variants for item in variant.items))
    leaves = specialisation.leaves("", fields, iter(()))
    return [(leaf, types.zero_of(leaf)) for _, leaf in leaves if isinstance(leaf, types.Scalar)]
