"""What a module from `cubec bindings` is made of. It calls `load` first, which refuses one that is out of date."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from cubec.compiler.check.modules import DISK, Definition, Program
from cubec.compiler.errors import Error, LaunchError
from cubec.runtime.api.embedded import Embedded, unpacked
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.api.module import Module
from cubec.runtime.api.programs import Snapshot, definition_at
from cubec.runtime.arguments.tile.written import WrittenPlan, parsed
from cubec.runtime.arguments.values import Constructor, NamedType, Record, type_object
from cubec.runtime.arguments.views import TensorMap, View
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.launch.launcher import Launcher
from cubec.runtime.launch.options import Options
from cubec.runtime.storage import cache

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device

__all__ = [
    "OMITTED", "AnyType", "Array", "DType", "Items", "NamedType", "Record", "TensorMap", "Value", "View",
    "fill", "load", "refuse_bare", "variant",
]  # fmt: skip

Parameters = ParamSpec("Parameters")
Element = TypeVar("Element", bound=np.generic)
Item = TypeVar("Item")
Made = TypeVar("Made", bound="Value")


class _OfPyTorch(Protocol):
    def data_ptr(self) -> int: ...


class _OfCuPy(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class _OfJax(Protocol):
    def block_until_ready(self) -> Any: ...


class _PyTorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


# Not "anything with DLPack", which would let a NumPy array of the wrong dtype through.
Array: TypeAlias = np.ndarray[Any, np.dtype[Element]] | Tensor | _OfPyTorch | _OfCuPy | _OfJax
Items: TypeAlias = tuple[Item, ...] | list[Item] | np.ndarray[Any, Any]
DType: TypeAlias = str | np.dtype[Any] | type[np.generic] | _PyTorchDType
AnyType: TypeAlias = DType | type[Record] | NamedType


class _Omitted:
    def __repr__(self) -> str:
        return "..."


# Shown as the default of a parameter that the launch fills in.
OMITTED: Any = _Omitted()


class StaleBindingsError(Error, ImportError):
    """The module no longer matches its .cube files, or this cubec."""


class _ValueClass(type):
    _type: Constructor | NamedType

    @property
    def dtype(cls) -> np.dtype[Any]:
        """For an array of this struct."""
        return cls._type.dtype


class Value(Record, metaclass=_ValueClass):
    """The base of the classes for structs and enums. A launch takes them as it takes any record."""

    _type: ClassVar[Constructor | NamedType]
    # For each field whose name had to change, the one in the .cube file.
    _spellings: ClassVar[Mapping[str, str]]

    def _replace(self, **changes: Any) -> Record:
        return Record(self._definition, self._variant, self._names, self._items)._replace(**changes)

    def __getattr__(self, name: str) -> object:
        return super().__getattr__(self._spellings.get(name, name))

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            raise AttributeError(f"the fields of a `{type(self).__name__}` cannot change; make another")

    def __reduce__(self) -> tuple[Any, ...]:
        if self._variant is None:
            return type(self), self._items
        return variant, (type(self), self._variant_name, *self._items)


def _adopt(value: Made, record: Record) -> Made:
    vars(value).update(vars(record))
    return value


def fill(value: Value, /, *fields: Any) -> None:
    assert isinstance(value._type, Constructor)
    _adopt(value, value._type(*fields))


def variant(enum: type[Made], name: str, /, *fields: Any) -> Made:
    assert isinstance(enum._type, NamedType)
    position, written = next(each for each in enumerate(enum._type._variants()) if each[1].name == name)
    names = tuple(field.name for field in written.fields)
    return _adopt(object.__new__(enum), Constructor(enum._type._definition, position, name, names)(*fields))


def refuse_bare(value: Value) -> None:
    raise LaunchError(f"`{type(value).__name__}` is an enum; use one of its variants: {', '.join(dir(value._type))}")


class TypedKernel(Kernel, Generic[Parameters]):
    """A kernel with the signature and the docstring of the function that stood for it."""

    __wrapped__: Callable[Parameters, None]

    if TYPE_CHECKING:

        def __call__(self, /, *positional: Parameters.args, **named: Parameters.kwargs) -> None: ...

        def emit(self, target: str, /, *positional: Parameters.args, **named: Parameters.kwargs) -> str: ...

        def explain(self, target: str, /, *positional: Parameters.args, **named: Parameters.kwargs) -> str: ...

        def using(  # type: ignore[override]
            self,
            *,
            device: str | Device | None = ...,
            line_size: int | None = ...,
            units: int | None = ...,
            cubes: int | Sequence[int] | Array[np.uint32] | None = ...,
            cube_dim: int | Sequence[int] | None = ...,
            stream: object = ...,
            debug: bool = ...,
            line_information: bool = ...,
            stages: int | None = ...,
            plan: str | os.PathLike[str] | Mapping[str, Any] | WrittenPlan | None = ...,
        ) -> Self: ...

    def _sibling(self, options: Options) -> Self:
        functools.update_wrapper(kernel := super()._sibling(options), self.__wrapped__)
        return kernel

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is, so that the other process has the embedded code too."""
        return _find, (self.__wrapped__.__module__, self.__wrapped__.__name__, self._options_to_pickle())


def _find(module: str, name: str, options: Options) -> Any:
    return getattr(importlib.import_module(module), name)._with(options)


class Loaded:
    def __init__(self, program: Program, embedded: Embedded, plans: Mapping[str, WrittenPlan]) -> None:
        self.program, self.embedded, self.plans = program, embedded, plans
        self._classes: dict[Definition, type[Value]] = {}

    def kernel(
        self, name: str, spellings: Mapping[str, str] | None = None
    ) -> Callable[[Callable[Parameters, None]], TypedKernel[Parameters]]:
        launcher = Launcher(self.program, self.program.kernels[name], None, self.embedded.find)
        launcher.signature.spellings = spellings or {}
        options = Options(plan=next((each for each in self.plans.values() if each.binds(launcher.tiles)), None))

        def declared(function: Callable[Parameters, None]) -> TypedKernel[Parameters]:
            functools.update_wrapper(kernel := TypedKernel[Parameters](launcher, options), function)
            return kernel

        return declared

    def declare(
        self, module: str, name: str, spellings: Mapping[str, str] | None = None
    ) -> Callable[[type[Made]], type[Made]]:
        def declared(class_: type[Made]) -> type[Made]:
            definition = definition_at(self.program, module, name)
            class_._type, class_._spellings = type_object(definition), spellings or {}
            self._classes[definition] = class_
            return class_

        return declared

    def value(self, name: str) -> Any:
        """Of a constant or an alias."""
        found = self.program.find(self.program.root, name)
        assert isinstance(found, Definition)
        return self._in_classes(Module(self.program, None)._attribute(found))

    def _in_classes(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._in_classes, value))
        if isinstance(value, Record) and isinstance(value._definition, Definition):
            made = object.__new__(self._classes.get(value._definition, Record))
            vars(made).update(vars(value), _items=self._in_classes(value._items))
            return made
        return value


def load(file: str, /, *, made_by: str, **contents: Any) -> Loaded:
    """Every version of cubec must take these two arguments, so that it can refuse a module of any other."""
    from cubec import __version__

    if made_by != f"cubec {__version__}":
        raise _stale(file, f"it was made by {made_by}, and this is cubec {__version__}")
    return _load(file, **contents)


def _load(
    file: str,
    folder: str,
    texts: dict[str, str],
    links: dict[str, str] | None = None,
    plans: dict[str, str] | None = None,
    compiler: str | None = None,
    generated: Sequence[str] = (),
    packed: str | None = None,
) -> Loaded:
    snapshot = Snapshot(tuple(texts.items()), tuple((links or {}).items()))
    texts_of_plans = plans or {}
    _require_unchanged(file, folder, snapshot, texts_of_plans)
    if packed is not None and compiler != cache.files_digest():
        raise _stale(file, "its code was generated by another build of cubec")
    embedded = Embedded() if packed is None else unpacked(packed, generated)
    written = {name: parsed(name, text) for name, text in texts_of_plans.items()}
    return Loaded(snapshot.load(embedded.parse), embedded, written)


def _require_unchanged(file: str, recorded: str, snapshot: Snapshot, plans: Mapping[str, str]) -> None:
    """Where the root file is absent, as in a wheel without it, the module's own copy stands for any that is missing."""
    home, root = Path(file).resolve().parent, snapshot.texts[0][0]
    folder = Path(os.path.normpath(home / recorded))
    # A package's build may have put the files beside the module.
    folder = home if DISK.has(home / root) and not DISK.has(folder / root) else folder
    has_root = DISK.has(folder / root)
    for name, _ in (*snapshot.texts, *snapshot.links):
        if not DISK.has(path := folder / name):
            if has_root:
                raise _stale(file, f"{path} is gone")
        elif DISK.read(path).text != snapshot.read(Path(name)).text:
            raise _stale(file, f"{path} has changed")
    # A package may ship its .cube files and leave out its plans.
    for name, text in plans.items():
        if DISK.has(path := folder / name) and DISK.read(path).text != text:
            raise _stale(file, f"{path} has changed")


def _stale(file: str, why: str) -> StaleBindingsError:
    return StaleBindingsError(f"{file} is stale: {why}; make it again with `cubec bindings`")
