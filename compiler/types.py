"""The language's types, and the values that exist at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Type:
    """Each subclass is a frozen dataclass."""

    def __init_subclass__(cls, eq: bool = True) -> None:
        dataclass(frozen=True, eq=eq, repr=False)(cls)

    @property
    def parts(self) -> tuple[Type, ...]:
        """The types directly inside this one."""
        return ()

    def walk(self) -> Iterator[Type]:
        waiting: list[Type] = [self]
        while waiting:
            yield (current := waiting.pop())
            waiting += current.parts

    @cached_property
    def holds_reference(self) -> bool:
        return isinstance(self, Reference) or any(part.holds_reference for part in self.parts)

    @cached_property
    def holds_block(self) -> bool:
        return isinstance(self, Block) or any(part.holds_block for part in self.parts)

    @property
    def is_scoped(self) -> bool:
        return isinstance(self, Struct) and self.declaration.is_scoped

    @cached_property
    def holds_scoped(self) -> bool:
        return self.is_scoped or any(part.holds_scoped for part in self.parts)

    @cached_property
    def is_value(self) -> bool:
        """Whether it can be copied. Buffers, tensors and atomics are only reached through references."""
        if isinstance(self, Buffer | Tensor | Atomic):
            return False
        return isinstance(self, Reference) or all(part.is_value for part in self.parts)

    @cached_property
    def depth(self) -> int:
        return 1 + max((part.depth for part in self.parts), default=0)

    @cached_property
    def part_count(self) -> int:
        # Hashing and comparing visit the generic arguments too, which doubles the work at each level of `W<W<T>>`.
        arguments = self.arguments if isinstance(self, Nominal) else ()
        return 1 + sum(part.part_count for part in (*self.parts, *arguments) if isinstance(part, Type))

    @cached_property
    def value_count(self) -> int:
        """How many scalars one value holds."""
        if isinstance(self, Array):
            return self.length * self.element.value_count
        if isinstance(self, Line):
            return int(self.lanes)
        if isinstance(self, Block):
            return self.rows * self.columns
        return sum(part.value_count for part in self.parts) if isinstance(self, Tuple | Nominal) else 1


class Scalar(Type, eq=False):
    name: str
    # Only an array argument has the kind "void": its elements are structs or complex numbers.
    kind: Literal["bool", "signed", "unsigned", "float", "void"]
    bits: int
    mantissa_bits: int = 0

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @cached_property
    def size(self) -> int:
        return self.bits // 8

    @cached_property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.is_signed else 0

    @cached_property
    def highest(self) -> int:
        return 1 if self.kind == "bool" else (1 << self.bits - self.is_signed) - 1

    @cached_property
    def exponent_bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - 2) - 1

    @cached_property
    def largest_finite(self) -> float:
        # e4m3 has no infinity and spends its top exponent on numbers.
        return 448.0 if self.name == "e4m3" else math.ldexp(2 - 2.0**-self.mantissa_bits, self.exponent_bias)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _scalar, (self.name, self.bits)


BOOL = Scalar("bool", "bool", 8)
I8, I16, I32, I64 = (Scalar(f"i{bits}", "signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Scalar(f"u{bits}", "unsigned", bits) for bits in (8, 16, 32, 64))
F16, BF16 = Scalar("f16", "float", 16, 10), Scalar("bf16", "float", 16, 7)
F32, F64 = Scalar("f32", "float", 32, 23), Scalar("f64", "float", 64, 52)
E4M3, E5M2 = Scalar("e4m3", "float", 8, 3), Scalar("e5m2", "float", 8, 2)
# By width: a specialisation picks one, and it never meets the other.
USIZE = {32: Scalar("usize", "unsigned", 32), 64: Scalar("usize", "unsigned", 64)}
UNSIGNED = {8: U8, 16: U16, 32: U32, 64: U64}
SIGNED = {8: I8, 16: I16, 32: I32, 64: I64}
# Those that a buffer can hold.
SCALARS = {
    scalar.name: scalar for scalar in (BOOL, *SIGNED.values(), *UNSIGNED.values(), F16, BF16, F32, F64, E4M3, E5M2)
}
LINE_SIZES = (1, 2, 4, 8, 16)


def _scalar(name: str, bits: int) -> Scalar:
    return USIZE[bits] if name == "usize" else SCALARS[name]


class Container(Type):
    element: Type

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.element,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.element}>"


class Line(Container):
    lanes: int

    @property
    def length(self) -> int:
        """As an array has."""
        return self.lanes

    def __repr__(self) -> str:
        return f"Line<{self.element}, {self.lanes}>"


class Array(Container):
    """`[T; N]`."""

    length: int

    def __repr__(self) -> str:
        return f"[{self.element}; {self.length}]"


class Block(Container):
    """`Block<T, R, C>`: a matrix that a whole cube holds."""

    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def __repr__(self) -> str:
        return f"Block<{self.element}, {self.rows}, {self.columns}>"


class Buffer(Container):
    """`Array<T>`, also spelled `[T]`: a run of elements whose length is known only at run time."""

    def __repr__(self) -> str:
        return f"Array<{self.element}>"


class Tensor(Container):
    """Source never spells the rank: it is None in a declared type, and comes from the value."""

    rank: int | None = None


class Atomic(Container):
    pass


class Reference(Type):
    target: Type
    mutable: bool

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.target,)

    def __repr__(self) -> str:
        return f"&mut {self.target}" if self.mutable else f"&{self.target}"


class Tuple(Type):
    items: tuple[Type, ...]

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.items

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.items))}{',' * (len(self.items) == 1)})"


class Declaration(Protocol):
    name: str
    qualified_name: str
    # The field of a library struct, from `#[wraps(field)]`, that has the struct's own name in generated code.
    wrapped: str | None
    # Whether it is a library struct with `#[scoped]`, which `check/scoped.py` describes.
    is_scoped: bool


class Nominal(Type):
    """A struct or an enum."""

    declaration: Declaration
    arguments: tuple[Type | Known, ...]

    def __repr__(self) -> str:
        return self.declaration.name + (f"<{', '.join(map(str, self.arguments))}>" if self.arguments else "")


class Struct(Nominal):
    # These mostly follow from the arguments, so hashing leaves them out.
    names: tuple[str, ...] = field(hash=False)
    items: tuple[Type, ...] = field(hash=False)

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.items


class Variant(NamedTuple):
    name: str
    names: tuple[str, ...]
    items: tuple[Type, ...]
    discriminant: int


class Enum(Nominal):
    variants: tuple[Variant, ...] = field(hash=False)

    @property
    def parts(self) -> tuple[Type, ...]:
        return tuple(item for variant in self.variants for item in variant.items)

    @property
    def is_option(self) -> bool:
        return self.declaration.qualified_name == "std::option::Option"


class Special(Type):
    name: str

    def __repr__(self) -> str:
        return self.name


UNIT = Tuple(())
NEVER = Special("!")
# These two exist only at compile time.
TEXT = Special("str")
TARGET = Special("Target")


class Hole(Type):
    """A generic that is not known yet. One named `_` matches anything and binds nothing."""

    name: str = "_"

    def __repr__(self) -> str:
        return self.name


class Opaque(Type):
    """`impl Trait` in a declared type. Like a tensor's rank, the value fills it in."""

    bound: str
    admits: Callable[[Type], bool] = field(compare=False)

    def __repr__(self) -> str:
        return f"impl {self.bound}"


class OpenSize(int):
    """A length or a lane count that is not known yet: what `Hole` is to types."""

    name: str

    def __new__(cls, name: str = "_") -> OpenSize:
        size = super().__new__(cls, 1)
        size.name = name
        return size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


class Choice(NamedTuple):
    """The value of an enum. Other values are bool, int, float, str, or a tuple of values."""

    variant: int
    items: tuple[Any, ...] = ()


@dataclass(frozen=True, repr=False)
class Known:
    """A comptime value. It compares by bits, since Python equates 1, 1.0 and True, and 0.0 with -0.0."""

    type: Type = field(hash=False)
    value: Any = field(compare=False)
    bits: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", repr(self.value))

    def __repr__(self) -> str:
        return show_value(self.type, self.value)


def show_value(type_: Type, value: Any) -> str:
    match type_:
        case Enum():
            variant = type_.variants[value.variant]
            payload = ", ".join(map(show_value, variant.items, value.items))
            return f"{type_.declaration.name}::{variant.name}" + (f"({payload})" if payload else "")
        case Struct():
            fields = zip(type_.names, map(show_value, type_.items, value), strict=True)
            return f"{type_.declaration.name} {{ {', '.join(f'{name}: {text}' for name, text in fields)} }}"
        case Tuple():
            return f"({', '.join(map(show_value, type_.items, value))})"
        case Array() | Line():
            return f"[{', '.join(show_value(type_.element, item) for item in value)}]"
    return str(value).lower() if type_ is BOOL else repr(value)


def fingerprint(subject: Type | Known) -> str:
    """Text that tells apart any two types or values of one program, in any process."""
    if isinstance(subject, Known):
        return f"{subject.bits}:{fingerprint(subject.type)}"
    # Joined, since a list's `repr` would double the escapes of its quotes at each level.
    inner = ",".join(map(fingerprint, subject.parts))
    if isinstance(subject, Nominal):
        return f"{subject.declaration.qualified_name}[{','.join(map(fingerprint, subject.arguments))}][{inner}]"
    return f"{subject}#{subject.rank if isinstance(subject, Tensor) else ''}[{inner}]"


def rebuild(type_: Type, change: Callable[[Type], Type]) -> Type:
    """Applies `change` to every type inside, innermost first, and then to the type itself."""

    def each(items: tuple[Type, ...]) -> tuple[Type, ...]:
        return tuple([rebuild(item, change) for item in items])

    if isinstance(type_, Nominal):
        type_ = replace(type_, arguments=tuple([rebuild_argument(argument, change) for argument in type_.arguments]))
    match type_:
        case Container():
            type_ = replace(type_, element=rebuild(type_.element, change))
        case Reference():
            type_ = replace(type_, target=rebuild(type_.target, change))
        case Tuple() | Struct():
            type_ = replace(type_, items=each(type_.items))
        case Enum():
            type_ = replace(type_, variants=tuple([one._replace(items=each(one.items)) for one in type_.variants]))
    return change(type_)


def rebuild_argument(argument: Type | Known, change: Callable[[Type], Type]) -> Type | Known:
    if isinstance(argument, Known):
        return Known(rebuild(argument.type, change), argument.value)
    return rebuild(argument, change)


def is_std(type_: Type, name: str) -> bool:
    """Whether it is the library's struct of this name."""
    declaration = type_.declaration if isinstance(type_, Struct) else None
    return declaration is not None and declaration.name == name and declaration.qualified_name.startswith("std::")


def is_sequence(type_: Type) -> bool:
    """Whether it is a vector, a matrix or a quaternion of the library, which a host may give as its items in order."""
    return isinstance(type_, Struct) and type_.declaration.qualified_name.startswith("std::vector::")


def lane_type(type_: Type) -> Type:
    """What a line or an atomic holds, or else the type itself."""
    return type_.element if isinstance(type_, (Line, Atomic)) else type_


def scalar_of(type_: Type) -> Scalar:
    if isinstance(type_, Scalar):
        return type_
    element = type_.element if isinstance(type_, Block) else lane_type(type_)
    assert isinstance(element, Scalar), type_
    return element


def lanes_of(type_: Type) -> int:
    return type_.lanes if isinstance(type_, Line) else 1


def size_of(type_: Type) -> int:
    """Bytes in a scalar, an atomic or a line."""
    return scalar_of(type_).size * lanes_of(type_)


def shaped_like(model: Type, element: Scalar) -> Type:
    return replace(model, element=element) if isinstance(model, (Line, Block)) else element


def zero_of(type_: Type) -> Any:
    """A block's is the one scalar that fills it."""
    match type_:
        case Block():
            return zero_of(type_.element)
        case Scalar():
            return False if type_ is BOOL else 0.0 if type_.is_float else 0
        case Line() | Array():
            return (zero_of(type_.element),) * type_.length
        case Enum():
            return Choice(0, tuple(map(zero_of, type_.variants[0].items)))
    return tuple(map(zero_of, type_.parts))


def scalar_or_none(type_: Type | None) -> Scalar | None:
    """The type itself, or its lanes' type, if it is a scalar or a line."""
    element = type_.element if isinstance(type_, Line) else type_
    return element if isinstance(element, Scalar) else None


def element_or_none(type_: Type | None) -> Scalar | None:
    """The same, for a block too."""
    return scalar_or_none(type_.element if isinstance(type_, Block) else type_)
