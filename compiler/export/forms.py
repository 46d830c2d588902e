"""How an exported kernel's arguments look to a caller, whatever the caller's language."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cubec.compiler import pipeline, records, specialisation, types
from cubec.compiler.check import views
from cubec.compiler.export.wording import documentation


@dataclass(frozen=True)
class Form:
    # The forms directly inside this one.
    parts: tuple[Form, ...] = field(default=(), kw_only=True)

    @property
    def zeros(self) -> list[int | bool]:
        """What it is passed as when its enum has another variant. An enum passes a tag and every variant's fields."""
        own = [False if self.type is types.BOOL else 0] if isinstance(self, Number) else []
        return own + [0] * isinstance(self, Optional | Choice) + [each for part in self.parts for each in part.zeros]


@dataclass(frozen=True)
class Number(Form):
    type: types.Scalar


@dataclass(frozen=True)
class Memory(Form):
    """An `Array` if it has no rank. Else a `Tensor`, a tensor map, or a view with no layout. Its part is an item."""

    element: types.Type
    rank: int | None
    written: bool


@dataclass(frozen=True)
class Sequence(Form):
    """A tuple, or else an array or a line."""

    is_tuple: bool


@dataclass(frozen=True)
class Record(Form):
    """A struct, or one variant of an enum."""

    name: str
    field_names: tuple[str, ...]
    documentation: tuple[str, ...] = ()
    # Whether a caller may give its fields in order, as for a vector.
    is_sequence: bool = False

    @property
    def fields(self) -> dict[str, Form]:
        return dict(zip(self.field_names, self.parts, strict=True))

    @property
    def is_positional(self) -> bool:
        return bool(self.parts) and self.field_names[0].isdecimal()


class Layered(Record):
    """A view with a layout. No export declares a type for it."""


@dataclass(frozen=True)
class Choice(Form):
    """An enum, whose parts are its variants' parts.

    One that holds a reference is not tagged, and has only the variant that is compiled in.
    """

    name: str
    variants: tuple[Record, ...]
    discriminants: tuple[int, ...]
    is_tagged: bool
    documentation: tuple[str, ...]


class Optional(Form):
    """Its one part is the item."""


class Absent(Form):
    """An option of a buffer, compiled in as `None`."""


class _Unbound(Form):
    """A tile with no memory, for which a caller passes nothing."""


class Parameters:
    """Walks a kernel's parameters in the order of `specialisation.leaves`."""

    def __init__(self, accepted: pipeline.Accepted, tile_ranks: Mapping[str, int]) -> None:
        # With the names that a refusal gives them.
        self.leaves: list[tuple[str, types.Scalar | types.Reference]] = []
        # What a caller passes: the same, but for a tile just its array.
        self.inputs: list[tuple[str, types.Scalar | types.Reference]] = []
        self._tile_ranks = tile_ranks
        # The names of the buffers that are seen through a layout.
        self.layered: set[str] = set()
        self._variants = iter(accepted.specialisation.variants)
        members = {each.name: self._form(each.name, each.type) for each in accepted.kernel.host_parameters}
        self.members = {name: form for name, form in members.items() if not isinstance(form, _Unbound)}

    @property
    def buffers(self) -> list[tuple[str, types.Reference]]:
        return [(name, type_) for name, type_ in self.leaves if isinstance(type_, types.Reference)]

    def _add(self, name: str, type_: types.Scalar | types.Reference) -> None:
        self.leaves.append((name, type_))
        self.inputs.append((name, type_))

    def _tile(self, name: str, tile: types.Type) -> Form:
        own = [leaf for _, leaf in specialisation.leaves(name, tile, self._variants)]
        self.leaves += [(name, leaf) for leaf in own]
        if not isinstance(buffer := own[0], types.Reference):
            return _Unbound()
        element, rank = types.scalar_of(buffer.target.parts[0]), self._tile_ranks[name]
        self.inputs.append((name, types.Reference(types.Tensor(element, rank), buffer.mutable)))
        return _memory(element, rank, buffer.mutable)

    def _fields(self, name: str, record: types.Struct | types.Variant) -> tuple[Form, ...]:
        return tuple([self._form(f"{name}.{own}", item) for own, item in zip(record.names, record.items, strict=True)])

    def _form(self, name: str, type_: types.Type) -> Form:
        match type_:
            case types.Scalar():
                self._add(name, type_)
                return Number(type_)
            case types.Reference(types.Buffer() | types.Tensor() as target):
                self._add(name, type_)
                return _memory(types.lane_type(target.element), getattr(target, "rank", None), type_.mutable)
            case types.Reference():
                return self._form(name, type_.target)
            case types.Struct() if types.is_std(type_, "Tile"):
                return self._tile(name, type_)
            case types.Struct() if types.is_std(type_, "Layered"):
                source, layout = type_.items
                self.layered.add(name)
                parts = self._form(name, source), self._form(f"{name}.layout", layout)
                return Layered("View", ("source", "layout"), parts=parts)
            case types.Struct() if views.is_handle(type_):
                return self._form(name, type_.items[0])
            case types.Struct():
                return _struct(type_, self._fields(name, type_))
            case types.Enum():
                return self._enum(name, type_)
        items = type_.parts if isinstance(type_, types.Tuple) else type_.parts * _length(type_)
        forms = [self._form(f"{name}[{at}]", item) for at, item in enumerate(items)]
        return Sequence(isinstance(type_, types.Tuple) or len(set(forms)) != 1, parts=tuple(forms))

    def _enum(self, name: str, enum: types.Enum) -> Form:
        is_tagged = not enum.holds_reference
        variants = enum.variants if is_tagged else (enum.variants[next(self._variants)],)
        if is_tagged:
            self._add(f"{name}.tag", types.U32)
        if enum.is_option:
            if not variants[-1].items:
                return Absent()
            item = self._form(name, variants[-1].items[0])
            return Optional(parts=(item,)) if is_tagged else item
        records = tuple([Record(each.name, each.names, parts=self._fields(name, each)) for each in variants])
        discriminants, notes = tuple(each.discriminant for each in variants), documentation(enum.declaration)
        parts = tuple(part for each in records for part in each.parts)
        return Choice(enum.declaration.name, records, discriminants, is_tagged, notes, parts=parts)


def _struct(type_: types.Struct, parts: tuple[Form, ...]) -> Record:
    notes = documentation(type_.declaration)
    return Record(type_.declaration.name, type_.names, notes, types.is_sequence(type_), parts=parts)


def _memory(element: types.Type, rank: int | None, written: bool) -> Memory:
    return Memory(element, rank, written, parts=(_stored(element),))


def _stored(type_: types.Type) -> Form:
    """As it lies in a buffer. A tuple is a struct there, since C++ does not say how its own tuples are laid out."""
    if not records.is_record(type_):
        return Number(types.scalar_of(type_))
    parts = tuple(map(_stored, type_.parts))
    if isinstance(type_, types.Array):
        return Sequence(False, parts=parts * type_.length)
    return (
        _struct(type_, parts)
        if isinstance(type_, types.Struct)
        else Record("Tuple", records.names_of(type_), parts=parts)
    )


def _length(type_: types.Type) -> int:
    return type_.length if isinstance(type_, types.Array) else types.lanes_of(type_)


def named_types(forms: Iterable[Form]) -> list[Record | Choice]:
    """The structs and enums among these, each once and after those that it holds."""
    found: dict[Record | Choice, None] = {}
    for form in dict.fromkeys(forms):
        found |= dict.fromkeys(named_types(form.parts))
        if isinstance(form, Record | Choice) and not isinstance(form, Layered):
            found[form] = None
    return list(found)
