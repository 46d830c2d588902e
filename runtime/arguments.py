"""Python values against the language's types: what each says about generics, and what it is passed as."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler import arithmetic, limits, specialisation, types
from cubec.compiler.errors import LaunchError, did_you_mean
from cubec.compiler.types import BOOL, Choice, Scalar, Type
from cubec.runtime import dtypes
from cubec.runtime.memory import Region
from cubec.runtime.regions import region_of
from cubec.runtime.values import Record

_PLAIN = (bool, int, float, str, type(None))


class Buffer(NamedTuple):
    """An array argument, with the parameter that it is for."""

    name: str
    region: Region
    type: types.Reference

    @property
    def element(self) -> Type:
        return self.type.target.parts[0]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type.target, types.Tensor)


# In the order of `specialisation.leaves`.
Leaves = list[Buffer | tuple[Scalar, Any]]


def adapt(value: Any, name: str, stream: int | None, depth: int = 0) -> tuple[Any, Any]:
    """The value with its arrays as regions, and a key that holds whatever can decide its type."""
    if type(value) in _PLAIN or isinstance(value, np.generic | int | float):
        return value, type(value)
    if depth > limits.TYPE_DEPTH:
        raise LaunchError(f"`{name}` nests too deeply")
    if isinstance(value, Record | tuple | list):
        names, items = (value._names, value._items) if isinstance(value, Record) else (range(len(value)), value)
        parts = [adapt(item, f"{name}.{part}", stream, depth + 1) for part, item in zip(names, items, strict=True)]
        adapted, keys = tuple([item for item, _ in parts]), tuple([key for _, key in parts])
        if isinstance(value, Record):
            return Record(value._definition, value._variant, value._names, adapted), (
                value._definition,
                value._variant,
                keys,
            )
        return adapted, keys
    if region := region_of(value, name, stream):
        return region, (region.dtype, len(region.shape))
    return value, type(value)


def described(value: Any) -> str:
    if isinstance(value, Region):
        return f"an array of {value.dtype}"
    if isinstance(value, Record):
        return f"a `{value._definition.name}`"
    if isinstance(value, tuple):
        return f"a sequence of {len(value)}"
    is_short = type(value) in _PLAIN and (not isinstance(value, int) or value.bit_length() < 200)
    return repr(value)[:60] if is_short or isinstance(value, np.generic) else f"a {type(value).__name__}"


def refusal(name: str, type_: Type, value: Any, advice: str | None = None) -> LaunchError:
    return LaunchError(f"`{name}` must be `{type_}`, not {described(value)}" + (f"; {advice}" if advice else ""))


def natural_type(value: Any) -> Scalar | None:
    """The type of a number that nothing else gives one."""
    if isinstance(value, np.generic):
        return dtypes.from_library(value.dtype)
    return (
        BOOL
        if isinstance(value, bool)
        else types.I32
        if isinstance(value, int)
        else types.F32
        if isinstance(value, float)
        else None
    )


def number(name: str, scalar: Scalar, value: Any) -> Any:
    given = natural_type(value)
    if given is None or (given is BOOL) != (scalar is BOOL) or (given.is_float and not scalar.is_float):
        raise refusal(name, scalar, value)
    if scalar is BOOL:
        return bool(value)
    exact = float(value) if given.is_float else int(value)
    if scalar.is_float:
        rounded = arithmetic.round_to(scalar, exact, saturate=False)
        if math.isinf(rounded) and (abs(exact) != math.inf or scalar is types.E4M3):
            raise LaunchError(f"`{name}`: {described(value)} does not fit in `{scalar}`")
        return rounded
    # A larger `usize` makes the launch use 64 bits.
    limit = types.U64 if scalar.name == "usize" else scalar
    if not limit.lowest <= exact <= limit.highest:
        raise LaunchError(f"`{name}`: {described(value)} does not fit in `{scalar}`")
    return exact


def parts(name: str, type_: Type, value: Any) -> tuple[int, list[tuple[str, Type, Any]]]:
    """The variant of an aggregate, and the name, the type and the value of each of its items."""
    if isinstance(type_, types.Enum) and type_.is_option:
        return (0, []) if value is None else (1, [(name, type_.parts[0], value)])
    if isinstance(type_, types.Struct | types.Enum):
        variant = _variant(name, type_, value)
        names, items = (type_.names, type_.items) if isinstance(type_, types.Struct) else type_.variants[variant][1:3]
        given = value._items if isinstance(value, Record) else ()
        if names != (value._names if isinstance(value, Record) else ()):
            raise refusal(name, type_, value, f"its fields are {', '.join(names) or 'none'}")
        return variant, [(f"{name}.{field}", item, each) for field, item, each in zip(names, items, given, strict=True)]
    if isinstance(value, Region) and value.host is not None and value.shape:
        value = tuple(adapt(row, name, None)[0] for row in value.host)
    if isinstance(type_, types.Array | types.Line) and isinstance(value, tuple):
        count = type_.length if isinstance(type_, types.Array) else type_.lanes
        items = (type_.element,) * (
            len(value) if isinstance(count, types.OpenSize) and count.name != "LINE_SIZE" else count
        )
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
    theirs = "" if value._variant is None else value._definition.item.variants[value._variant].name  # type: ignore[attr-defined]
    if theirs not in names:
        raise refusal(name, type_, value, did_you_mean(theirs, names))
    return names.index(theirs)


def constant(name: str, type_: Type, value: Any) -> Any:
    """A comptime value, in the compiler's form."""
    if isinstance(type_, Scalar):
        return number(name, type_, value)
    if isinstance(type_, types.Special):
        if not isinstance(value, str) or type_ is not types.TEXT:
            raise refusal(name, type_, value)
        return value
    variant, items = parts(name, type_, value)
    values = tuple([constant(*item) for item in items])
    return Choice(variant, values) if isinstance(type_, types.Enum) else values


def flatten(name: str, type_: Type, value: Any, leaves: Leaves) -> None:
    if isinstance(type_, Scalar):
        leaves.append((type_, number(name, type_, value)))
    elif isinstance(type_, types.Reference):
        if isinstance(type_.target, types.Buffer | types.Tensor):
            leaves.append(Buffer(name, value, type_))
        else:
            flatten(name, type_.target, value, leaves)
    else:
        chosen, items = parts(name, type_, value)
        is_tagged = isinstance(type_, types.Enum) and not type_.holds_reference
        variants = type_.variants if isinstance(type_, types.Enum) and is_tagged else ()
        leaves += [(types.U32, chosen)] * is_tagged
        leaves += [zero for variant in variants[:chosen] for item in variant.items for zero in _zeros(item)]
        for item in items:
            flatten(*item, leaves)
        leaves += [zero for variant in variants[chosen + 1 :] for item in variant.items for zero in _zeros(item)]


def _zeros(type_: Type) -> Iterator[tuple[Scalar, Any]]:
    return (
        (leaf, types.zero_of(leaf))
        for _, leaf in specialisation.leaves("", type_, iter(()))
        if isinstance(leaf, Scalar)
    )
