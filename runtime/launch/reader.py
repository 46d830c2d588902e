"""Turns one call's arguments into symbols, and writes the Python that reads those symbols from any call of its kind.

Calls are of one kind if they are spelled alike, their arguments have the same classes, and their arrays have the same
devices, dtypes and ranks. The code is generated, since a loop over the arguments would cost more than the launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler.errors import Error
from cubec.compiler.host import tracing
from cubec.compiler.host.arrays import contiguous_strides
from cubec.compiler.host.python_printer import Constants, Exit
from cubec.compiler.host.symbols import ALIGNMENT, Stage, Trace, retyped
from cubec.runtime.arguments.tile.operand import DeviceOperand, Operand, Spec
from cubec.runtime.arguments.values import Record, complex_of, is_number, parts_of
from cubec.runtime.arrays import pytorch
from cubec.runtime.arrays.libraries import is_array, library_of
from cubec.runtime.arrays.library import Library, ReadDirectly, order_of
from cubec.runtime.arrays.memory import InHostMemory, Region

_MOST_LISTED = 64
_FROM_ZERO = 0, 2**64 - 1
# What reading an argument of another kind can raise. The call's own checks then say what is wrong with it.
_ERRORS = Error, AttributeError, RuntimeError, TypeError, ValueError
_ABSENT = type("Absent", (), {})()


class Arguments(NamedTuple):
    positional: tuple[Any, ...]
    named: Mapping[str, Any]


class UntraceableError(Exception):
    """An argument that generated code cannot read, such as a host array with gaps."""


def _arguments(named: Mapping[str, Any], *positional: Any) -> Arguments:
    return Arguments(tuple([each for each in positional if each is not _ABSENT]), named)


def _static_key(record: Record) -> Hashable:
    key, sizes, floats = record._opened
    return key, sizes, *map(_exact, floats)


def _exact(number: Any) -> Hashable:
    """Equality would take -0.0 for 0.0, and no NaN for itself."""
    return number if number > 0 else repr(number)


class Reader:
    """`static` has the positions and the names of the arguments that are traced for one value at a time.

    `listed` has those where a NumPy array stands for its numbers, as for a vector.
    """

    def __init__(
        self, trace: Trace, given: Arguments, static: Container[int | str], listed: Container[int | str]
    ) -> None:
        self._trace, self._numbers = trace, itertools.count()
        self._constants = Constants(errors=_ERRORS, absent=_ABSENT)
        naming, (positional, named) = self._constants.name, given
        variables = [self._variable() for _ in (*positional, *named)]
        self._positional = variables[: (count := len(positional))]
        self._lines = [f"if more or len(named) != {len(named)}: break" if named else "if more or named: break"]
        for each, name in zip(variables[count:], named, strict=True):
            self._lines.append(f"{each} = named.get({naming(name)}, absent)")
        self._arrays: dict[Library, dict[str, Region]] = {}
        # The tensors of tile operands.
        self._exact: list[Region] = []
        self._addresses: list[str] = []
        # The parts of the key: first those that are static, and then each size with the pattern that unpacks it.
        self._static: list[str] = []
        self._sizes: list[tuple[str, str]] = []
        # What changes on every call: its name, and how it is read.
        self._varying: dict[str, str] = {}
        stages = [None if each in static else Stage.CALL for each in (*range(count), *named)]
        self._listed = {
            variable for variable, each in zip(variables, (*range(count), *named), strict=True) if each in listed
        }
        values = self._all(variables, [*positional, *named.values()], stages)
        with tracing.into(trace):
            pytorch.require_alike(self._exact)
        self.arguments = Arguments(tuple(values[:count]), dict(zip(named, values[count:], strict=True)))
        self.static_count, self.varying = len(self._static), ", ".join(self._varying)
        # The pattern that unpacks a key.
        self.sizes = f"[{', '.join([*'_' * self.static_count, *(pattern for _, pattern in self._sizes)])}]"

    def compiled(
        self, find: Callable[..., Any], search: Callable[..., Any], *others: Callable[[Arguments], Any]
    ) -> list[Callable[..., Any]]:
        """For each of `others`, a function that takes a call's own arguments, and hands it a call of another kind.

        `find(key)` gives what last served such sizes, if anything. `search` takes over where that does not serve.
        """
        naming = self._constants.name
        tests = [test for library, arrays in self._arrays.items() for test in library.recognition(arrays, naming)]
        key = "".join(f"{each}, " for each in (*self._static, *(text for text, _ in self._sizes)))
        reading = [*self._lines, *[f"if not ({' and '.join(tests)}): break"] * bool(tests), *self._addresses]
        reading.append(f"run = {naming(find)}(key := ({key}))")
        varying = "".join(f"{each}, " for each in self._varying.values())
        positional = "".join(f"{each}, " for each in self._positional)
        given = f"{naming(_arguments)}(named, {positional}*more)"
        # The loop is there to be broken out of.
        lines = ["while True:", " try:", *(f"  {line}" for line in reading), " except errors: break"]
        lines += [f" if run is not None and type(result := run({varying})) is not {naming(Exit)}: return result"]
        lines += [f" return {naming(search)}(key, ({varying}), ({positional}), named)"]
        lines += [f"return other({given})"]
        own = "".join(f"{each}=absent, " for each in self._positional) + "/, " * bool(self._positional)
        read = self._constants.function([f"def read({own}*more, **named):", *(f" {line}" for line in lines)])
        # Each gets its own copy of the code, which CPython specialises for one set of globals.
        code, names = read.__code__, read.__globals__
        return [FunctionType(code.replace(), names | {"other": each}, None, read.__defaults__) for each in others]

    def _variable(self) -> str:
        return f"a{next(self._numbers)}"

    def _all(self, variables: list[str], values: Sequence[Any], stages: Sequence[Stage | None]) -> list[Any]:
        """Each has the stage of its integers, or None if it is static."""
        self._require_types(variables, values)
        return list(map(self._one, variables, values, stages))

    def _require_types(self, variables: list[str], values: Sequence[Any]) -> None:
        pairs = zip(variables, values, strict=True)
        if differs := [f"type({each}) is not {self._constants.name(type(value))}" for each, value in pairs]:
            self._lines.append(f"if {' or '.join(differs)}: break")

    def _items(self, text: str, items: Sequence[Any], stage: Stage | None) -> list[Any]:
        self._lines.append(f"[{', '.join(variables := [self._variable() for _ in items])}] = {text}")
        self._listed.update(variables if text in self._listed else ())
        return self._all(variables, items, [stage] * len(items))

    def _one(self, variable: str, value: Any, stage: Stage | None) -> Any:
        if isinstance(value, tuple | list):
            items = self._items(variable, value, None if stage is None else Stage.SIZES)
            return value if stage is None else items if isinstance(value, list) else tuple(items)
        if variable in self._listed and type(value) is np.ndarray and value.ndim and 0 < value.size <= _MOST_LISTED:
            return tuple(self._items(variable, list(value), Stage.SIZES))
        if isinstance(value, complex | np.complexfloating):
            return complex_of(*self._items(f"{variable}.real, {variable}.imag", (value.real, value.imag), stage))
        if stage is None or not (isinstance(value, Record) or is_number(value) or is_array(value)):
            if any(map(is_array, parts_of(value))):
                raise UntraceableError
            if isinstance(value, Record) or (is_number(value) and not isinstance(value, int)):
                variable = f"{self._constants.name(_static_key if isinstance(value, Record) else _exact)}({variable})"
            self._static += [variable] * (value is not None)
            return value
        if isinstance(value, DeviceOperand) and pytorch.is_torch(value._checked[1]):
            return self._operand(variable, *value._checked[:2])
        if isinstance(value, Record):
            self._lines.append(f"{variable}_key, {variable}_sizes, {variable}_others = {variable}._opened")
            # The programs of one kind all take the same inputs.
            self._lines.append(f"if len({variable}_sizes) != {len(value._opened[1])}: break")
            self._static.append(f"{variable}_key")
            sizes = self._numbered(f"{variable}_sizes", value._opened[1], None)
            return value._reopened(iter(sizes), iter(self._items(f"{variable}_others", value._opened[2], stage)))
        if not is_number(value):
            return self._array(variable, value)
        plain = int if isinstance(value, int | np.integer) else float
        text = variable if type(value) is plain else f"{plain.__name__}({variable})"
        if plain is int and stage is Stage.SIZES:
            return retyped(self._size(text, int(value), None), type(value))
        self._varying[variable] = text
        return retyped(self._trace.input(variable, Stage.CALL, plain(value)), type(value))

    def _operand(self, variable: str, spec: Spec, tensor: Any) -> Operand:
        """Its spec is static and fixes the tensor's shape. So one guard in the trace does for reading that."""
        self._lines.append(f"{variable}_key, {(inner := self._variable())}, _ = {variable}._checked")
        self._static.append(f"{variable}_key")
        self._require_types([inner], [tensor])
        library, _, region = self._recognised(inner, tensor)
        self._exact.append(self._arrays[library].pop(inner))
        return Operand.of(spec, spec.laid_over(self._addressed(library, inner, region)))

    def _numbered(self, text: str, values: tuple[int, ...], bounds: tuple[float, float] | None) -> tuple[int, ...]:
        names = [self._variable() for _ in values]
        self._sizes.append((text, f"[{', '.join(names)}]"))
        return tuple(self._trace.input(name, Stage.SIZES, it, bounds) for name, it in zip(names, values, strict=True))

    def _size(self, text: str, value: int, bounds: tuple[float, float] | None = _FROM_ZERO) -> int:
        self._sizes.append((text, name := self._variable()))
        size: int = self._trace.input(name, Stage.SIZES, value, bounds)
        return size

    def _recognised(self, variable: str, array: Any) -> tuple[Library, str, Region]:
        """Its library, the variable that describes it, and its region with no symbols but for its holder."""
        try:
            region = (library := library_of(array)) and library.describe(array, "", None)
        except Error:
            raise UntraceableError from None
        if not (library and region and library.can_trace(array, region)):
            raise UntraceableError
        if not (is_direct := isinstance(library, ReadDirectly)):
            described = f"{self._constants.name(library.describe)}({variable}, '', None)"
            self._lines.append(f"{(variable := self._variable())} = {described}")
        self._varying[variable] = library.holder.format(variable)
        holder = self._trace.input(variable, Stage.CALL, array if is_direct else region.owner)
        self._arrays.setdefault(library, {})[variable] = region = replace(region, symbol=holder, is_new=False)
        return library, variable, region

    def _array(self, variable: str, array: Any) -> Region:
        library, variable, region = self._recognised(variable, array)
        if len(region.shape) == 1:
            shape: tuple[int, ...] = (self._size(library.length.format(variable), region.shape[0]),)
        else:
            shape = self._numbered(library.shape.format(variable), region.shape, _FROM_ZERO)
        traced = replace(region, shape=shape)
        # Decided before the strides are read, so that what follows can assume it.
        _ = traced.is_empty
        is_contiguous = library.knows_contiguity and region.is_contiguous
        if not is_contiguous:
            unit = region.dtype.size if library.has_strides_in_bytes else 1
            bounds = None if library.has_negative_strides else _FROM_ZERO
            given = tuple(stride * unit for stride in region.strides)
            strides = self._numbered(library.strides.format(variable), given, bounds)
            traced.strides = library.in_elements("", strides, unit)
        # As products of the extents, a contiguous array's strides leave the least to check.
        if is_contiguous or traced.is_contiguous:
            traced.strides = contiguous_strides(shape)
        return self._addressed(library, variable, traced)

    def _addressed(self, library: Library, variable: str, region: Region) -> Region:
        address, start = library.address.format(variable), region.footprint.address
        if region.device and not region.device.has_pointers:
            return replace(region, address=self._size(address, start))
        self._addresses.append(f"{(name := variable + '_address')} = {address}")
        self._varying[name] = name
        symbol = self._trace.input(name, Stage.CALL, start, _FROM_ZERO)
        symbol.low_bits = self._size(f"{name} & {ALIGNMENT - 1}", start % ALIGNMENT, (0, ALIGNMENT - 1))
        # PyTorch can free a tensor's memory and leave its shape.
        if not (region.is_empty or symbol):
            raise UntraceableError
        if region.device:
            return replace(region, address=symbol)
        assert region.host is not None
        strides = region.strides if order_of(region.host) == "C" else contiguous_strides(region.shape[::-1])[::-1]
        with tracing.into(self._trace):
            host = library.host_of(region.symbol, region)
        return replace(region, host=host, in_host=InHostMemory(region.dtype, region.shape, strides, symbol))
