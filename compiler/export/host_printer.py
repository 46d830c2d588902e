"""What printing a host program in C++ and in JavaScript have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.emit import text
from cubec.compiler.emit.names import Names
from cubec.compiler.emit.printer import Module, Printer
from cubec.compiler.emit.text import Text
from cubec.compiler.export.host_program import inputs_of
from cubec.compiler.export.kernels import Variant
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import Scalar, Type, scalar_of


class HostPrinter(Printer):
    """Prints the body of a function of `inputs`. It returns the counts, or calls `refuse`."""

    def __init__(self, variant: Variant, is_reserved: Callable[[str], bool]) -> None:
        *body, output = variant.program
        inputs = sorted(
            {each.source: each for each in inputs_of(variant.program)}.values(), key=lambda each: each.source
        )
        # With no pieces, it stands for the output.
        body.append(ir.Native("native", (), (output.inputs,)))
        super().__init__(Module("", "", body, list(inputs), 1, variant.accepted.target), Names(is_reserved))
        self.span = variant.accepted.kernel.function.span

    @abstractmethod
    def read(self, value: ir.Input) -> Text:
        """From `inputs`."""

    @abstractmethod
    def table(self, name: str, memory: ir.Memory, items: str) -> str: ...

    @abstractmethod
    def listed(self, items: str) -> str: ...

    @abstractmethod
    def string(self, words: str) -> str: ...

    @abstractmethod
    def operation(self, operation: ir.Operation, source: Scalar, result: Scalar, operands: list[Text]) -> Text: ...

    def printed(self) -> str:
        for each in self.module.parameters:
            assert isinstance(each, ir.Input)
            self.line(self.declaration(self.input_names[each.source], each.type, self.read(each), False) + ";")
        for memory in self.fixed_memories:
            items = [self.literal(ir.constant(scalar_of(memory.element), value)).code for value in memory.data]
            self.line(self.table(self.memory_names[memory], memory, self.listed(", ".join(items))) + ";")
        return self.print_body()

    def input(self, value: ir.Input) -> Text:
        return Text(self.input_names[value.source])

    def header(self, keyword: str, condition: Text | None) -> str:
        return f"{keyword} ({condition or 'true'})"

    def safe_step(self, loop: ir.For, counter: Text, end: Text, step: Text) -> Text:
        return text.call("step_towards", counter, step, end)

    def zero(self, type_: Type) -> Text:
        return self.literal(ir.constant(scalar_of(type_), types.zero_of(type_)))

    def expression(self, value: ir.Operation | ir.Position | ir.Load, operands: list[Text]) -> Text:
        if isinstance(value, ir.Load):
            loaded = Text(f"{self.memory_names[value.memory]}[{operands[1]}]")
            return loaded if value.guard is ir.TRUE else _choice(operands[0], loaded, self.zero(value.type))
        assert isinstance(value, ir.Operation)
        if value.operation == "select":
            return _choice(*operands)
        source, result = scalar_of(value.operands[0].type), scalar_of(value.type)
        verb, _, format_ = value.operation.partition("_")
        if verb == "encode" and format_.endswith("_pair"):
            single = replace(value, operation=value.operation.removesuffix("_pair"))
            low, high = (self.operation(single, source, result, [each]) for each in operands)
            return text.binary(low, "|", text.binary(high, "<<", self.literal(ir.constant(types.U32, 16))))
        return self.operation(value, source, result, operands)

    def effect(self, statement: ir.Store | ir.Atomic | ir.Collective, operands: list[Text]) -> None:
        assert isinstance(statement, ir.Store)
        guard, index, value = operands
        action = self.assignment(f"{self.memory_names[statement.memory]}[{index}]", value)
        self.line(action if statement.guard is ir.TRUE else f"if ({guard}) {{ {action} }}")

    def native(self, statement: ir.Native | ir.Address | ir.Descriptor, operands: list[Text]) -> None:
        assert isinstance(statement, ir.Native)
        if not statement.pieces:
            return self.line(f"return {self.listed(', '.join(map(str, operands)))};")
        pieces = [self.string(each) if isinstance(each, str) else operands[each] for each in statement.pieces]
        self.line(f"{text.call('refuse', *pieces)};")


def _choice(test: Text, if_true: Text, if_false: Text) -> Text:
    return Text(f"{test.at(text.LOGIC)} ? {if_true.at(text.LOGIC)} : {if_false.at(text.LOGIC)}", text.LOOSE)
