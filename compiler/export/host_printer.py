"""What printing a host program in C++ and in JavaScript have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

from cubec.compiler import targets
from cubec.compiler.emit import text
from cubec.compiler.emit.names import Names
from cubec.compiler.emit.printer import Module, Printer
from cubec.compiler.emit.text import Text, choice
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.passes.memory import legalise_memory
from cubec.compiler.passes.simplify import simplify
from cubec.compiler.passes.split_lines import split_lines
from cubec.compiler.passes.structure import structure
from cubec.compiler.passes.widen import widen
from cubec.compiler.types import F64, U32, Scalar, Type, scalar_of, zero_of


class HostPrinter(Printer):
    """Prints a program as a function of the inputs that it reads. A narrow float is given as its bits."""

    def __init__(self, program: ir.Block, span: Span, is_reserved: Callable[[str], bool]) -> None:
        build = Builder()
        build.block += program[:-1]
        results = [build.cast(e, F64) if scalar_of(e.type).is_float else e for e in program[-1].inputs]
        build.emit(ir.Output(tuple(results)))
        # Like a host, this target has no arithmetic on vectors.
        target = targets.default_target("cuda")
        body = split_lines(legalise_memory(simplify(build.block), target, span), target)
        *body, output = structure(simplify(widen(body, narrow_cells=False)))
        self.span, self.inputs, self.results = span, ir.inputs_of(program), output.inputs
        # It stands for the output.
        body.append(ir.Native("native", (), (output.inputs,)))
        super().__init__(Module("", "", body, list(self.inputs), 1, target), Names(is_reserved))

    @abstractmethod
    def heading(self) -> str:
        """From the bracket after the function's name, up to its statements."""

    @abstractmethod
    def output(self, items: str) -> str: ...

    def call(self, name: str, arguments: list[Text]) -> Text:
        return text.call(name, *arguments)

    @abstractmethod
    def table(self, name: str, memory: ir.Memory, items: str) -> str: ...

    @abstractmethod
    def operation(self, operation: ir.Operation, source: Scalar, result: Scalar, operands: list[Text]) -> Text: ...

    def printed(self) -> str:
        for memory in self.fixed_memories:
            items = [self.literal(ir.constant(scalar_of(memory.element), value)).code for value in memory.data]
            self.line(self.table(self.memory_names[memory], memory, ", ".join(items)) + ";")
        return f"{self.heading()}\n{self.print_body()}\n}}"

    def input(self, value: ir.Input) -> Text:
        return Text(self.input_names[value.source])

    def safe_step(self, loop: ir.For, counter: Text, end: Text, step: Text) -> Text:
        return text.call("step_towards", counter, step, end)

    def zero(self, type_: Type) -> Text:
        return self.literal(ir.constant(scalar_of(type_), zero_of(type_)))

    def expression(self, value: ir.Operation | ir.Position | ir.Load, operands: list[Text]) -> Text:
        if isinstance(value, ir.Load):
            loaded = Text(f"{self.memory_names[value.memory]}[{operands[1]}]")
            return loaded if value.guard is ir.TRUE else choice(operands[0], loaded, self.zero(value.type))
        assert isinstance(value, ir.Operation)
        if value.operation == "select":
            return choice(*operands)
        source, result = scalar_of(value.operands[0].type), scalar_of(value.type)
        verb, _, format_ = value.operation.partition("_")
        if verb == "encode" and format_.endswith("_pair"):
            single = replace(value, operation=value.operation.removesuffix("_pair"))
            low, high = (self.operation(single, source, result, [each]) for each in operands)
            return text.binary(low, "|", text.binary(high, "<<", self.literal(ir.constant(U32, 16))))
        return self.operation(value, source, result, operands)

    def effect(self, statement: ir.Store | ir.Atomic | ir.Collective, operands: list[Text]) -> None:
        assert isinstance(statement, ir.Store)
        guard, index, value = operands
        action = self.assignment(f"{self.memory_names[statement.memory]}[{index}]", value)
        self.line(action if statement.guard is ir.TRUE else f"if ({guard}) {{ {action} }}")

    def native(self, statement: ir.Native | ir.Address | ir.Descriptor | ir.Prefetch, operands: list[Text]) -> None:
        self.line(f"return {self.output(', '.join(map(str, operands)))};")
