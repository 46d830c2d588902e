"""What printing a launcher's trace in C++ and in JavaScript have in common."""

from __future__ import annotations

import itertools
import operator
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from cubec.compiler import pipeline
from cubec.compiler.emit import text
from cubec.compiler.export import launch
from cubec.compiler.export.host_printer import HostPrinter
from cubec.compiler.export.kernels import Kernel
from cubec.compiler.export.wording import Identifiers
from cubec.compiler.host import aliasing, division
from cubec.compiler.host.printer import TracePrinter
from cubec.compiler.host.symbols import Symbol
from cubec.compiler.ir import nodes as ir

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&&", "or": "||"}
_LONGEST_INLINE = 100


class LaunchPrinter(TracePrinter[text.Text]):
    # The language's comparisons, each with its opposite.
    comparisons = (("eq", "==", "!="), ("lt", "<", ">="), ("le", "<=", ">"))

    def __init__(self, kernel: Kernel, programs: dict[str, str], is_reserved: Callable[[str], bool]) -> None:
        """`programs` gathers the functions that the export's launchers call: each one's name, by its definition."""
        scope = Identifiers(lambda name: is_reserved(name) or bool(re.fullmatch(r"v\d+|(program|launch)_\d+", name)))
        self.kernel, self.programs = kernel, programs
        self.names = [scope.fresh(re.sub(r"\W+", "_", each).removesuffix("_")) for each in launch.input_names(kernel)]
        super().__init__(launch.traced(kernel, self.names), [])
        self.steps = _sunk(self.steps)

    @abstractmethod
    def host_printer(self, program: ir.Block) -> HostPrinter: ...

    @abstractmethod
    def operand(self, value: Any) -> text.Text:
        """As the trace's arithmetic takes it."""

    @abstractmethod
    def operation(self, symbol: Symbol, operands: list[text.Text]) -> text.Text:
        """One that the two languages spell differently."""

    @abstractmethod
    def declaration(self, name: str, symbol: Symbol, value: text.Text) -> str: ...

    @abstractmethod
    def start(self, code: pipeline.Generated, grid: list[Any], first: list[Any], values: list[Any]) -> text.Text: ...

    def variable(self, name: str) -> text.Text:
        return text.Text(name)

    def is_long(self, value: text.Text, depth: int) -> bool:
        # A search stays behind the test that makes it needless.
        return len(value.code) > _LONGEST_INLINE and "reachable(" not in value.code

    def expression(self, symbol: Symbol, operands: list[text.Text]) -> text.Text:
        match symbol.operation, *symbol.operands:
            case "effect", "if", _:
                return text.Text(f"if ({operands[1]}) {{")
            case "effect", "end" | "return" as verb:
                return text.Text("}" if verb == "end" else "return;")
            case "effect", "refuse", *pieces:
                runs = itertools.groupby(pieces, lambda piece: type(piece) in (str, int))
                joined = [each for is_text, run in runs for each in (["".join(map(str, run))] if is_text else run)]
                return text.Text(f"{text.call('refuse', *map(self.text, joined))};")
            case "effect", "start", pipeline.Generated() as code, *parts:
                return text.Text(f"return {self.start(code, *map(items, parts))};")
            case "tuple", *_:
                return text.Text("")
            case "program", *_:
                printer = self.host_printer(symbol.operands[0])
                name = self.programs.setdefault(printer.printed(), f"program_{len(self.programs)}")
                return printer.call(name, operands[1:])
            case "call", function, *_ if function not in (aliasing.reachable, division.reciprocal):
                # A narrow float is read as its bits, which is how it is passed.
                return operands[-1]
            case "mod", value, by if type(by) is int and by in (2**32, 2**64):
                # It makes a parameter unsigned, which storing that does too.
                return self.operand(value)
            case "not", _:
                return operands[0].negated()
            case "select", _, if_true, if_false:
                return self.selected(symbol, text.choice(operands[0], self.operand(if_true), self.operand(if_false)))
        numbers = list(map(self.operand, symbol.operands))
        for name, sign, opposite in self.comparisons:
            if name == symbol.operation:
                left, right = numbers
                return text.binary(left, sign, right)._replace(opposite=text.binary(left, opposite, right))
        if symbol.operation in _OPERATORS:
            return text.binary(numbers[0], _OPERATORS[symbol.operation], numbers[1])
        return self.operation(symbol, numbers)

    def selected(self, symbol: Symbol, value: text.Text) -> text.Text:
        return value

    def assignment(self, name: str, symbol: Symbol, value: text.Text) -> str:
        if symbol.operation in ("effect", "tuple"):
            return value.code
        return self.declaration(name, symbol, value)

    def printed(self) -> str:
        """The launcher's body."""
        return "\n".join(f"    {line}" for line in _block(line for _, line in self.statements() if line))


def items(value: Any) -> list[Any]:
    """Of a tuple in a trace."""
    return list(value.operands if type(value) is Symbol else value)


def _sunk(steps: list[Any]) -> list[Any]:
    """Moves each value to just before its first use, in the innermost block that holds all its uses."""
    # A place is the numbers of the `if`s around a statement, and then its own.
    places: dict[int, tuple[int, ...]] = {}
    blocks: list[int] = []
    for number, step in enumerate(steps):
        if step.operation == "effect":
            places[id(step)] = (*blocks, number)
            blocks = {"if": [*blocks, number], "end": blocks[:-1]}.get(step.operands[0], blocks)
    for step in reversed(steps):
        for each in step.operands:
            if type(each) is Symbol and (place := places.get(id(step))):
                first, last = sorted([place, places.get(id(each), place)])
                shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, last)))
                places[id(each)] = first[: shared + 1]
    return sorted(steps, key=lambda step: places.get(id(step), ()))


def _block(lines: Iterator[str]) -> list[str]:
    """Indents the lines up to the end of their block."""
    result: list[str] = []
    for line in itertools.takewhile("}".__ne__, lines):
        inner = _block(lines) if line.endswith("{") else [line]
        if line == "if (true) {" or not line.endswith("{"):
            result += inner
        elif line != "if (false) {":
            result += [f"{line} {inner[0]} }}"] if len(inner) == 1 else [line, *(f"    {each}" for each in inner), "}"]
    return result
