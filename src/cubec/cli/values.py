"""The arguments of `cubec run`, from text to what a Python caller would pass."""

from __future__ import annotations

import inspect
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cubec.cli import npy, parsing
from cubec.compiler import records, types
from cubec.compiler.check import declared, expressions, paths, untyped
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.context import Scope
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target
from cubec.runtime.arguments import structured, views
from cubec.runtime.arguments.values import Constructor, python_value
from cubec.runtime.arrays import dtypes

_WORDS = {"None": None, "inf": math.inf, "nan": math.nan}
# A string, which stays as it is, or a file name that is still to be quoted.
_FILE_OR_STRING = re.compile(r'"[^"]*"|([^\s,:(){}\[\]"]+\.(?:npy|npz(?::\w+)?))\b', re.IGNORECASE)
# A file, and perhaps the name of an array in it.
_FILE = re.compile(r"(.*\.npy)|(.*\.npz)(?::([^,(){}]+))?", re.IGNORECASE | re.DOTALL)
_COMPLEX = re.compile(r"\(?[-+\d.e]*[\d.]j\)?", re.IGNORECASE)
# As an expression, the type of `zeros(Vec3<f32>, 8)` needs `::`.
_GENERIC_OF_ZEROS = re.compile(r"\b(zeros\(\s*[\w:]*\w)<")
# People type `+2` and `.5`, which the language does not have.
_PLUS, _BARE_POINT = re.compile(r"^\+(?=[\d.])"), re.compile(r"^(-?)\.(?=\d)")


def _quantized(values: Any, scales: Any, format: str, block: Any = None, scale: str = "f32") -> Any:
    return views.quantized(values, scales, views.QuantScheme(format, block, scale))


_VIEWS: dict[str, Callable[..., Any]] = {"view": views.view, "tensor_map": views.tensor_map, "quantized": _quantized}


class Reader:
    def __init__(self, program: Program, target: Target) -> None:
        self.checker, self.scope = TypeChecker(program, target), Scope(program.root)
        # Each array that was read, with its file.
        self.inputs: list[tuple[Path, np.ndarray[Any, Any]]] = []

    def type_(self, name: str, text: str) -> types.Type:
        with parsing.reading(name, text):
            return declared.complete_type(self.checker, self.scope, parsing.type_(text))

    def value(self, name: str, text: str) -> Any:
        if _FILE.fullmatch(text):
            return self._read(text, name)
        if _COMPLEX.fullmatch(text):
            with suppress(ValueError):
                return complex(text)
        with parsing.reading(name, text):
            if Path(text).suffix[1:].isalpha() and re.fullmatch(r'[^"(){}\[\]]+', text):
                raise CompileError("only a .npy or .npz file can be an argument", parsing.expression("0").span)
            quoted = _FILE_OR_STRING.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text)
            quoted = _GENERIC_OF_ZEROS.sub(r"\1::<", quoted)
            return self._value(parsing.expression(_BARE_POINT.sub(r"\g<1>0.", _PLUS.sub("", quoted))))

    def _read(self, text: str, parameter: str = "") -> np.ndarray[Any, Any]:
        """Without a name, a .npz file gives its only array, or else that of the parameter's name."""
        found = _FILE.fullmatch(text)
        assert found
        # Not every shell expands a tilde that follows `=`.
        path = Path(os.path.expanduser(found[1] or found[2]))
        if found[1]:
            array = npy.read(path)
        else:
            names = npy.names_in(path)
            array = npy.read_member(path, found[3] or (names[0] if len(names) == 1 else parameter))
        self.inputs.append((path, array))
        return array

    def _dtype(self, written: tree.Expression) -> np.dtype[Any] | None:
        with suppress(CompileError):
            type_ = declared.complete_type(self.checker, self.scope, written)
            return None if records.unstorable(type_) else structured.dtype_of(type_)
        return None

    def _zeros(self, written: tree.Call) -> np.ndarray[Any, Any]:
        dtype = self._dtype(written.arguments[0]) if written.arguments else None
        shape = [self._value(each) for each in written.arguments[1:]]
        if dtype is None or not shape or not all(isinstance(each, int | np.integer) and each >= 0 for each in shape):
            raise CompileError("`zeros` takes a type and a shape, as in `zeros(f32, 64, 1000)`", written.span)
        try:
            return np.zeros(shape, dtype)
        except (ValueError, TypeError):
            raise CompileError("no array can have this shape", written.span) from None

    def _view(self, name: str, written: tree.Call) -> Any:
        signature = inspect.signature(_VIEWS[name])
        try:
            signature.bind(*written.arguments)
        except TypeError:
            raise CompileError(f"`{name}` takes {', '.join(signature.parameters)}", written.span) from None
        return _VIEWS[name](*map(self._value, written.arguments))

    def _value(self, written: tree.Expression) -> Any:
        """Numbers without a suffix stay exact, so that they take the parameter's type as Python's do."""
        match written:
            case tree.Number(suffix=None):
                return _number(written)
            case tree.Unary(operator="-", operand=tree.Path(name="inf")):
                return -math.inf
            case tree.Literal(value=str(text)) if _FILE.fullmatch(text):
                return self._read(text)
            case tree.Path(name=str(name)) if name in _WORDS:
                return _WORDS[name]
            case tree.TupleLiteral() | tree.ArrayLiteral():
                return tuple(map(self._value, written.items))
            case tree.Repeat():
                count = expressions.constant(self.checker, self.scope, written.count, self.checker.usize).value
                declared.within_limits(types.Array(types.BOOL, count), written.span)
                return (self._value(written.item),) * count
            case tree.Call(callee=tree.Path(name="Some"), arguments=(inner,)):
                return self._value(inner)
            case tree.Call(callee=tree.Path(name="zeros")):
                return self._zeros(written)
            case tree.Call(callee=tree.Path(name=str(name))) if name in _VIEWS:
                return self._view(name, written)
            case tree.Call(callee=tree.Path() as path) if make := self._constructor(path):
                return make(*map(self._value, written.arguments))
            case tree.StructLiteral(rest=None) if make := self._constructor(written.path):
                fields = {field.name: self._value(value) for field, value in written.fields}
                if len(fields) < len(written.fields):
                    raise CompileError("a field is given twice", written.span)
                return make(**fields)
            case tree.Path() if make := self._constructor(written):
                return make()
        if tree.is_untyped(written):
            advice = "give a number a suffix, as in `1.0f64 / 3.0`"
            raise CompileError("this arithmetic does not say what type it is done in", written.span, advice)
        known = untyped.constant(self.checker, self.scope, written)
        is_typed = not isinstance(known, declared.Untyped)
        if is_typed and isinstance(known.type, types.Scalar) and known.type.name in types.SCALARS:
            return dtypes.to_numpy(known.type).type(known.value)
        return python_value(known.type, known.value)

    def _constructor(self, path: tree.Path) -> Constructor | None:
        found = paths.resolve(self.checker, self.scope, path)
        if isinstance(found, types.Struct) and isinstance(found.declaration, Definition):
            return Constructor(found.declaration, None, found.declaration.name, found.names)
        if isinstance(found, paths.VariantOf) and isinstance(found.enum.declaration, Definition):
            names = found.enum.variants[found.variant].names
            if not found.enum.is_option:
                return Constructor(found.enum.declaration, found.variant, path.span.text, names)
        return None


def _number(written: tree.Number) -> int | float:
    try:
        magnitude = written.magnitude if isinstance(written.magnitude, int) else float(written.magnitude)
    except OverflowError:
        raise CompileError("this number is too large for any type", written.span) from None
    return -magnitude if written.negative else magnitude
