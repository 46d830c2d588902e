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
from cubec.compiler.host.arrays import Buffer, Leaves
from cubec.compiler.host.evaluate import evaluate
from cubec.compiler.ir import nodes as ir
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
        self._checked, self._variants = host_defaults.check(checker, kernel, parameter, bindings, read), variants
        self._programs: dict[tuple[bool, ...], ir.Block] = {}
        leaves = specialisation.leaves("", types.Tuple(tuple(read.values())), iter(variants))
        # Lowering finds mistakes too, which `cubec check` reports.
        self._program(tuple(False for _, leaf in leaves if isinstance(leaf, types.Reference)))

    def _program(self, are_reversed: tuple[bool, ...]) -> ir.Block:
        if are_reversed not in self._programs:
            parameters, _, scalars = self._checked
            forms = (
                BufferForm(at, has_offset=True, dense=False, reversed=each) for at, each in enumerate(are_reversed)
            )
            wanted = Specialisation("", (), (), self._variants, tuple(forms))
            self._programs[are_reversed] = simplify(lower_host(parameters, scalars.span, wanted, [scalars]))
        return self._programs[are_reversed]

    def value(self, leaves: Leaves) -> Any:
        """In a trace it leaves one guard on the value, which other shapes can pass."""
        regions = (leaf.region for leaf in leaves if isinstance(leaf, Buffer))
        program = self._program(tuple(tracing.decided(region.reach[0] < 0) for region in regions))
        scalars = evaluate(program, buffers.inputs(leaves, self._line_size, self._target))
        return _assembled(self._checked.type, iter(tracing.pinned(tuple(scalars))))


def _assembled(type_: types.Type, scalars: Iterator[Any]) -> Any:
    def items(whole: types.Type | types.Variant) -> tuple[Any, ...]:
        return tuple([_assembled(item, scalars) for _, item in specialisation.members(whole)])

    if isinstance(type_, types.Scalar):
        return arithmetic.cast(type_, next(scalars))
    if isinstance(type_, types.Enum):
        every = [(next(scalars), types.Choice(at, items(each))) for at, each in enumerate(type_.variants)]
        return next(choice for is_chosen, choice in every if is_chosen)
    return items(type_)
