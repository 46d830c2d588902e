"""The language's types as Python annotations."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from cubec.compiler import types
from cubec.compiler.bindings.signatures import OpenSignature
from cubec.compiler.check import views
from cubec.compiler.check.modules import Definition

# What a plan puts behind a tile.
TileMemory = Literal["plain", "packed", "unbound"]

ANY = "_typing.Any"
_NUMBERS = {"Int": "int", "Float": "float", "Numeric": "float", "Scalar": "float"}
_NUMPY = {types.BOOL: "bool_", types.F16: "float16", types.F32: "float32", types.F64: "float64"}
_NUMPY |= {each: f"int{bits}" for bits, each in types.SIGNED.items()}
_NUMPY |= {each: f"uint{bits}" for bits, each in types.UNSIGNED.items()}


def declarations(type_: types.Type) -> list[Definition]:
    """Of the structs and enums that a caller makes for a value of this type."""
    if isinstance(type_, types.Struct) or (isinstance(type_, types.Enum) and not type_.is_option):
        assert isinstance(type_.declaration, Definition)
        inner = [each for part in type_.arguments if isinstance(part, types.Type) for each in declarations(part)]
        return inner if views.is_handle(type_) else [type_.declaration, *inner]
    return [each for part in type_.parts for each in declarations(part)]


class Annotations:
    """For the types in one item. `classes` has the name of each struct and enum where the annotations stand."""

    def __init__(self, signature: OpenSignature, classes: Mapping[Any, str]) -> None:
        self.signature, self.classes = signature, classes

    def of(self, type_: types.Type, memories: Collection[TileMemory] = ()) -> str:
        """`memories` is for a tile. With none, its array is plain."""
        match type_:
            case types.Scalar():
                return "bool" if type_ is types.BOOL else "float" if type_.is_float else "int"
            case types.Reference():
                return self.of(type_.target, memories)
            case types.Buffer(element) | types.Tensor(element):
                return _array(element)
            case types.Array() | types.Line():
                return f"_cubec.Items[{self.of(type_.element)}]"
            case types.Tuple():
                return f"tuple[{', '.join(map(self.of, type_.items)) or '()'}]"
            case types.Enum() if type_.is_option:
                return f"{self.of(type_.parts[0], memories).removesuffix(' | None')} | None"
            case types.Struct() if views.is_handle(type_):
                if types.is_std(type_, "View"):
                    return f"_cubec.Array[{ANY}] | _cubec.View"
                return "_cubec.TensorMap" if types.is_std(type_, "TensorMap") else "_cubec.View"
            case types.Struct() if types.is_std(type_, "Tile"):
                element = next((each for each in type_.arguments[:1] if isinstance(each, types.Type)), types.Hole())
                arrays = [_array(element)] * ("plain" in memories or not memories)
                arrays += [_array(types.U32)] * ("packed" in memories)
                # A built operand is a record, and so is a view.
                return _union([*arrays, "_cubec.Record", *["None"] * ("unbound" in memories)])
            case types.Struct() if types.is_std(type_, "Complex"):
                return "complex | _cubec.Record"
            case types.Struct() if types.is_sequence(type_):
                return f"_cubec.Record | _cubec.Items[{ANY if type_.parts[0].parts else self.of(type_.parts[0])}]"
            case types.Struct() if views.is_library(type_):
                # `cubec.layout` makes these too.
                return "_cubec.Record"
            case types.Struct() | types.Enum():
                return self.classes.get(type_.declaration, ANY)
            case types.Hole():
                traits = self.signature.traits(type_.name)
                numbers = [name for trait, name in _NUMBERS.items() if trait in traits]
                return numbers[0] if numbers else _union(self._implementors(type_.name)) or ANY
        return "str" if type_ is types.TEXT else ANY

    def of_generic(self, name: str, aliases: bool) -> str:
        """Of the keyword that names a type."""
        if any(trait in _NUMBERS for trait in self.signature.traits(name)):
            return "_cubec.DType"
        classes = [f"type[{each}]" for each in self._implementors(name)]
        return _union([*classes, *["_cubec.NamedType"] * aliases]) if classes else "_cubec.AnyType"

    def _implementors(self, generic: str) -> list[str]:
        """Empty unless a user's trait bounds it, and each type that has the trait has a class."""
        for found in self.signature.implementors(generic):
            names = [self.classes.get(getattr(each, "declaration", None)) for each in found]
            if all(names):
                return list(filter(None, names))
        return []


def _array(element: types.Type) -> str:
    scalar = types.lane_type(element)
    is_numpy = isinstance(scalar, types.Scalar) and scalar in _NUMPY
    return f"_cubec.Array[{f'_numpy.{_NUMPY[types.scalar_of(scalar)]}' if is_numpy else ANY}]"


def _union(names: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(names))
