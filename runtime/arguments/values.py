"""The structs and enums of a module, as Python sees them: `k.Pair(a=1, b=2)`, `k.Side.Lhs`."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Never

import numpy as np

from cubec.compiler import limits, types
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import LaunchError, advice_for, did_you_mean
from cubec.compiler.host.symbols import is_symbol, retyped
from cubec.compiler.host.tracing import example
from cubec.compiler.syntax import tree
from cubec.runtime.arguments.structured import declared_dtype
from cubec.runtime.arrays.libraries import is_array
from cubec.runtime.arrays.memory import Region


def missing_attribute(owner: str, name: str, known: list[str]) -> AttributeError:
    advice = did_you_mean(name, known) or f"it has {', '.join(known) or 'nothing that Python can use'}"
    return AttributeError(f"{owner} has no `{name}`; {advice}")


class Size(int):
    """An integer that is a `usize` where nothing else gives it a type."""

    def __new__(cls, value: int) -> Size:
        return retyped(value, cls) if is_symbol(value) else super().__new__(cls, value)


class LibraryStruct(NamedTuple):
    """Stands for a definition in `std::`, which each program loads for itself."""

    module: str
    name: str


@dataclass(frozen=True, repr=False)
class Record:
    """A struct, or one variant of an enum, with its fields. They are checked against their types at launch."""

    _definition: Definition | LibraryStruct
    _variant: int | None
    _names: tuple[str, ...]
    _items: tuple[Any, ...]
    # What is compiled in and has no field, by name.
    _constants: tuple[tuple[str, Any], ...] = ()

    # The fields of the class that hold numbers or arrays which may differ from launch to launch.
    _varying: ClassVar[tuple[str, ...]] = ("_items",)

    @functools.cached_property
    def _opened(self) -> Opened:
        sizes, others = list[int](), list[Any]()
        key = _key_of([getattr(self, name) for name in self._varying], sizes, others)
        return _token((self._definition, self._variant, self._names, self._constants, key)), tuple(sizes), tuple(others)

    def _reopened(self, sizes: Iterator[int], others: Iterator[Any]) -> Record:
        changes = {name: reopened(getattr(self, name), sizes, others) for name in self._varying}
        return self._replace(**changes) if any(changes.values()) else self

    def _replace(self, **changes: Any) -> Record:
        return replace(self, **changes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_opened", "T")}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._names:
            raise AttributeError(name)
        return self._items[self._names.index(name)]

    def __call__(self, /, *positional: Any, **named: Any) -> Never:
        raise LaunchError(f"`{self._variant_name or self._definition.name}` is a value already, and cannot be called")

    @property
    def _variant_name(self) -> str:
        item = self._definition.item if isinstance(self._definition, Definition) else None
        return item.variants[self._variant].name if isinstance(item, tree.Enum) and self._variant is not None else ""

    def __repr__(self) -> str:
        is_enum = self._variant is not None
        title = f"{self._definition.name}.{self._variant_name}" if is_enum else self._definition.name
        shown = [
            repr(value) if name.isdigit() else f"{name}={value!r}"
            for name, value in zip(self._names, self._items, strict=True)
        ]
        return f"{title}({', '.join(shown)})" if shown or not is_enum else title


def as_struct(value: Any) -> Any:
    """A complex number as the library's struct. Anything else stays as it is."""
    return complex_of(value.real, value.imag) if isinstance(value, complex | np.complexfloating) else value


def complex_of(re: Any, im: Any) -> Record:
    return Record(LibraryStruct("complex", "Complex"), None, ("re", "im"), (re, im))


def parts_of(value: Any, with_wholes: bool = False) -> Iterator[Any]:
    """What a struct, a view or a sequence holds, at any depth. Any other value is its own only part."""
    if isinstance(value, Record | tuple | list):
        yield from [value] * with_wholes
        for item in value._items if isinstance(value, Record) else value:
            yield from parts_of(item, with_wholes)
    else:
        yield value


def with_parts(value: Any, parts: Iterator[Any]) -> Any:
    """The same value with other parts, given in the order of `parts_of`."""
    if isinstance(value, Record):
        return value._replace(_items=with_parts(value._items, parts))
    if isinstance(value, tuple | list):
        items = [with_parts(item, parts) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, list) else tuple(items)
    return next(parts)


# A key for all of a value but its numbers and its arrays; its integers; and its floats and its arrays.
Opened = tuple[Hashable, tuple[int, ...], tuple[Any, ...]]


def is_number(value: Any) -> bool:
    """Whether a symbol can stand for it."""
    is_real = isinstance(value, int | float | np.integer | np.floating) or value.__class__.__module__ == "ml_dtypes"
    return is_real and not isinstance(value, bool | np.timedelta64)


@functools.lru_cache(maxsize=4096)
def _token(key: Hashable) -> object:
    """It stands for a large key, and is quick to hash and to compare."""
    return object()


def _key_of(value: Any, sizes: list[int], others: list[Any]) -> Any:
    """Adds what the key leaves out to the lists."""
    if type(value) is Size or (isinstance(value, (int, np.integer)) and is_number(value)):
        sizes.append(int(value))
    elif isinstance(value, (tuple, list)):
        return tuple([_key_of(item, sizes, others) for item in value])
    elif isinstance(value, Record):
        key, own_sizes, own_others = value._opened
        sizes += own_sizes
        others += own_others
        return key
    elif is_array(value) or is_number(value):
        others.append(value)
    else:
        return type(value), value
    return type(value)


def reopened(value: Any, sizes: Iterator[int], others: Iterator[Any]) -> Any:
    """The same value with symbols for what `_opened` gives."""
    if isinstance(value, Record):
        return value._reopened(sizes, others)
    if isinstance(value, tuple | list):
        return tuple([reopened(item, sizes, others) for item in value])
    if is_number(value) and isinstance(value, int | np.integer):
        return retyped(next(sizes), type(value))
    return next(others) if is_number(value) or is_array(value) else value


def untraced(value: Any) -> Any:
    """As it is in this call, with no guard."""
    if isinstance(value, Record):
        return value._replace(**{name: untraced(getattr(value, name)) for name in value._varying})
    if isinstance(value, tuple | list):
        return tuple(map(untraced, value))
    if isinstance(value, Region):
        return value.untraced()
    return value.kind(example(value)) if is_symbol(value) else value


def _frozen(name: str, value: Any, depth: int = 0) -> Any:
    """A launch remembers a struct's fields, so they must not change."""
    if depth > limits.TYPE_DEPTH:
        raise LaunchError(f"the field `{name}` nests too deeply")
    if isinstance(value, list | tuple):
        return tuple([_frozen(name, item, depth + 1) for item in value])
    return as_struct(value)


@dataclass(frozen=True, repr=False)
class Constructor:
    definition: Definition
    variant: int | None
    title: str
    names: tuple[str, ...]

    def __call__(self, /, *positional: Any, **named: Any) -> Record:
        if len(positional) > len(self.names):
            raise LaunchError(f"`{self.title}` has {len(self.names)} fields, and was given {len(positional)}")
        given = dict(zip(self.names, positional, strict=False))
        for name in named:
            if name in given:
                raise LaunchError(f"the field `{name}` of `{self.title}` is given twice")
            if name not in self.names:
                raise LaunchError(f"`{self.title}` has no field `{name}`; {advice_for(name, self.names, 'it has')}")
        given |= named
        for name in self.names:
            if name not in given:
                raise LaunchError(f"`{self.title}` lacks its field `{name}`")
        items = tuple(_frozen(name, given[name]) for name in self.names)
        return Record(self.definition, self.variant, self.names, items)

    @property
    def dtype(self) -> np.dtype[Any]:
        """For an array of this struct, laid out as C would."""
        return declared_dtype(self.definition)

    def __repr__(self) -> str:
        return f"<cubec type {self.title}>"


@dataclass(frozen=True, repr=False)
class NamedType:
    """An enum, whose attributes are its variants, or an alias."""

    _definition: Definition

    def _variants(self) -> tuple[tree.Variant, ...]:
        return self._definition.item.variants if isinstance(self._definition.item, tree.Enum) else ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        for position, variant in enumerate(self._variants()):
            if variant.name == name:
                names = tuple(field.name for field in variant.fields)
                constructor = Constructor(self._definition, position, f"{self._definition.name}::{name}", names)
                return constructor if names else constructor()
        if name == "dtype" and not self._variants():
            return declared_dtype(self._definition)
        raise missing_attribute(f"`{self._definition.name}`", name, dir(self))

    def __call__(self, /, *positional: Any, **named: Any) -> Never:
        name, variants = self._definition.name, dir(self)
        if variants:
            raise LaunchError(f"`{name}` is an enum; choose a variant, as in `{name}.{variants[0]}`")
        raise LaunchError(f"`{name}` only names a type, and makes no value; pass it for a generic")

    def __dir__(self) -> list[str]:
        return [variant.name for variant in self._variants()]

    def __repr__(self) -> str:
        return f"<cubec type {self._definition.name}>"


def type_object(definition: Definition) -> Constructor | NamedType:
    if isinstance(definition.item, tree.Struct):
        return Constructor(definition, None, definition.name, tuple(field.name for field in definition.item.fields))
    return NamedType(definition)


def plain_type(value: Any) -> Any:
    """A class of a generated module stands for the type object that it was made from."""
    return vars(value).get("_type", value) if isinstance(value, type) and issubclass(value, Record) else value


def python_value(type_: types.Type, value: Any) -> Any:
    """A comptime value as a caller would write it."""
    match type_:
        case types.Array() | types.Line():
            return tuple(python_value(type_.element, item) for item in value)
        case types.Tuple():
            return tuple(map(python_value, type_.items, value))
        case types.Struct() if types.is_std(type_, "Complex"):
            return complex(*value)
        case types.Struct(Definition() as definition):
            return Record(definition, None, type_.names, tuple(map(python_value, type_.items, value)))
        case types.Enum(Definition() as definition):
            _, names, item_types, _ = type_.variants[value.variant]
            items = tuple(map(python_value, item_types, value.items))
            return next(iter(items), None) if type_.is_option else Record(definition, value.variant, names, items)
    return value
