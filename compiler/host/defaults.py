"""Works out a comptime default that reads the arguments of a launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cubec.compiler import arithmetic, specialisation, types
from cubec.compiler.check import host_defaults
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.inference import Bindings
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.host import buffers, tracing
from cubec.compiler.host.arrays import Leaves
from cubec.compiler.host.evaluate import evaluate
from cubec.compiler.lower.kernel import lower_host
from cubec.compiler.passes.simplify import simplify
from cubec.compiler.specialisation import BufferForm, Specialisation
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target


class HostDefault:
    """`read` and `variants` describe the parameters that it reads, as a specialisation describes them all."""

    def __init__(
        self,
        program: Program,
        kernel: Definition,
        parameter: tree.Parameter,
        bindings: Bindings,
        read: Mapping[str, types.Type],
        variants: tuple[int, ...],
        target: Target,
        line_size: int,
    ) -> None:
        self.name, self.read, self._target, self._line_size = parameter.name, read, target, line_size
        checker = TypeChecker(program, target, line_size, types.USIZE[64])
        parameters, self._type, scalars = host_defaults.check(checker, kernel, parameter, bindings, read)
        leaves = specialisation.leaves("", types.Tuple(tuple(read.values())), iter(variants))
        forms = tuple(BufferForm(at, has_offset=True, dense=False, reversed=True) for at, _ in enumerate(leaves))
        self._program = simplify(
            lower_host(parameters, scalars.span, Specialisation("", (), (), variants, forms), [scalars])
        )

    def value(self, leaves: Leaves) -> Any:
        """In a trace it leaves one guard on the value, which other shapes can pass."""
        scalars = evaluate(self._program, buffers.inputs(leaves, self._line_size, self._target))
        return _assembled(self._type, iter(tracing.pinned(tuple(scalars))))


def _assembled(type_: types.Type, scalars: Iterator[Any]) -> Any:
    def items(whole: types.Type | types.Variant) -> tuple[Any, ...]:
        return tuple([_assembled(item, scalars) for _, item in specialisation.members(whole)])

    if isinstance(type_, types.Scalar):
        return arithmetic.cast(type_, next(scalars))
    if isinstance(type_, types.Enum):
        every = [(next(scalars), types.Choice(at, items(each))) for at, each in enumerate(type_.variants)]
        return next(choice for is_chosen, choice in every if is_chosen)
    return items(type_)
