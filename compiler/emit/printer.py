"""What printing C and WGSL have in common: statements, and when a value can be written inside the one that uses it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from cubec.compiler import abi, ops, types
from cubec.compiler.emit import text
from cubec.compiler.emit.names import Names
from cubec.compiler.emit.text import Text
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.targets import Target

INDENT = "    "
_LONGEST_INLINE = 96
# Stands for all memory among the things that a value depends on.
_MEMORY = object()
_ON_MEMORY = ir.Load, ir.Store, ir.DeclareArray
_PURE = ir.Operation, ir.Position, ir.Load, ir.Read
_EFFECTS = ir.Store, ir.Atomic, ir.Collective, ir.Native
_OPPOSITES = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "=="}


@dataclass
class Module:
    """A legalised, structured kernel, ready to print."""

    name: str
    summary: str
    body: ir.Block
    # The signature, in order. A memory here is the one that the body uses, if it uses any.
    parameters: list[ir.Input | ir.Memory]
    units: int
    target: Target
    cluster: int = 1
    resident: int = 0
    overlaps: bool = False


class Printer(ABC):
    def __init__(self, module: Module, names: Names) -> None:
        self.module, self.names = module, names
        self.lines: list[str] = []
        self.depth = 1
        self.source_line: Span | None = None
        self.memory_names: dict[ir.Memory, str] = {}
        # By `ir.Input.source`.
        self.input_names: dict[int, str] = {}
        self.signature: list[abi.Binding | abi.Field] = []
        for parameter in module.parameters:
            name = names.fresh(parameter.name)
            if isinstance(parameter, ir.Memory):
                self.memory_names[parameter] = name
                self.signature.append(abi.Binding(name, parameter.binding, parameter.writable))
            else:
                self.input_names[parameter.source] = name
                self.signature.append(abi.Field(name, types.scalar_of(parameter.type), parameter.source))
        self.fixed_memories = [each for each in ir.memories(module.body) if each.space in ("shared", "constant")]
        self.memory_names |= {memory: names.fresh(memory.name) for memory in self.fixed_memories}
        # The arrays that are registers of PTX, and so have no name in C.
        self.in_ptx: set[ir.Memory] = set()
        self.named: dict[ir.Value | ir.Variable, Text] = {}
        self._literals: dict[ir.Constant, Text] = {}
        # Values that are held back, so that each can be printed inline where it is used.
        self._waiting: dict[ir.Value, Text] = {}
        self._depends_on: dict[ir.Value, set[object]] = {}
        self._dependants: dict[object, list[ir.Value]] = defaultdict(list)
        self._uses: Counter[ir.Value] = Counter()
        self._used_elsewhere: set[ir.Value] = set()
        self._changes: dict[ir.Statement, set[object]] = {}
        self._order: dict[ir.Value, int] = {}
        self._exit_tests: dict[ir.Statement, Text] = {}
        self._count_uses(module.body)

    @abstractmethod
    def literal(self, constant: ir.Constant) -> Text: ...

    @abstractmethod
    def input(self, value: ir.Input) -> Text: ...

    @abstractmethod
    def expression(self, value: ir.Operation | ir.Position | ir.Load, operands: list[Text]) -> Text:
        """A value with no effect. `operands` follow `value.inputs`."""

    @abstractmethod
    def effect(self, statement: ir.Store | ir.Atomic | ir.Collective, operands: list[Text]) -> None:
        """Prints it, and calls `define` if `is_used`."""

    @abstractmethod
    def declaration(self, name: str, type_: types.Type, value: Text, mutable: bool) -> str:
        """Without its semicolon."""

    @abstractmethod
    def array_declaration(self, name: str, memory: ir.Memory) -> str: ...

    def header(self, keyword: str, condition: Text | None) -> str:
        """The start of an `if` or a `while`, before its brace. A `while` with no condition never ends."""
        return f"{keyword} ({condition or 'true'})"

    @abstractmethod
    def safe_step(self, loop: ir.For, counter: Text, end: Text, step: Text) -> Text:
        """The counter's next value, or `end` if adding the step would pass it."""

    def native(self, statement: ir.Native | ir.Address | ir.Descriptor | ir.Prefetch, operands: list[Text]) -> None:
        """Only the C dialects have these."""
        raise AssertionError(statement)

    def read_registers(self, loads: list[ir.Load]) -> None:
        """Consecutive loads from `in_ptx`. It may also define operations on them."""
        raise AssertionError(loads)

    def write_registers(self, stores: list[ir.Store]) -> None:
        raise AssertionError(stores)

    def before_loop(self, loop: ir.For | ir.Loop) -> None:
        """Prints what the target's compiler should know of a loop."""
        return None

    def repeated(self, statement: ir.Statement) -> tuple[ir.Value, ...]:
        """The operands whose text a statement prints more than once, and which so need names."""
        return ()

    def line(self, code: str) -> None:
        self.lines.append(INDENT * self.depth + code)

    def is_used(self, value: ir.Value) -> bool:
        return self._uses[value] > 0

    def define(self, value: ir.Value | ir.Variable, code: Text, mutable: bool = False) -> None:
        name = self.names.fresh(value.name)
        self.line(self.declaration(name, value.type, code, mutable) + ";")
        self.named[value] = Text(name)

    def assignment(self, place: str, value: Text) -> str:
        if value.parts and value.parts[0] == place and value.level in (text.SUM, text.PRODUCT, text.BITS):
            return f"{place} {value.parts[1]}= {value.parts[2]};"
        return f"{place} = {value};"

    def operator(self, operation: ir.Operation, operands: list[Text]) -> Text:
        """One of `ops.OPERATORS`, spelled as C and WGSL both do."""
        name, scalar = operation.operation, types.scalar_of(operation.operands[0].type)
        symbol = ops.OPERATORS[name].summary
        if name == "neg":
            return text.minus(operands[0])
        if name == "not":
            return operands[0].negated() if scalar is types.BOOL else Text(f"~{operands[0].at(text.UNARY)}", text.UNARY)
        if scalar is types.BOOL:
            symbol = {"&": "&&", "|": "||", "^": "!="}.get(symbol, symbol)
        result = text.binary(operands[0], symbol, operands[1])
        if symbol in _OPPOSITES and not scalar.is_float:
            return result._replace(opposite=text.binary(operands[0], _OPPOSITES[symbol], operands[1]))
        return result

    def print_body(self) -> str:
        self._block(self.module.body)
        return "\n".join(self.lines)

    def _count_uses(self, block: ir.Block) -> set[object]:
        """Counts uses, and returns what the block changes."""
        changes: set[object] = set()
        used: list[ir.Value] = []
        for statement in block:
            used += (inputs := statement.inputs)
            self._used_elsewhere.update(inputs[1:] if isinstance(statement, ir.For) else self.repeated(statement))
            if statement.blocks:
                self._changes[statement] = set().union(*[self._count_uses(inner) for inner in statement.blocks])
            elif isinstance(statement, ir.Write):
                self._changes[statement] = {statement.variable}
            elif isinstance(statement, _EFFECTS):
                self._changes[statement] = {_MEMORY}
            changes.update(self._changes.get(statement, ()))
        self._uses.update(used)
        self._used_elsewhere.update(set(used).difference(block))
        return changes

    def _text(self, value: ir.Value) -> Text:
        """The text for one use of a value."""
        if isinstance(value, ir.Constant):
            return self._literals.get(value) or self._literals.setdefault(value, self.literal(value))
        if isinstance(value, ir.Input):
            return self.input(value)
        if value not in self._waiting:
            return self.named[value]
        self._uses[value] -= 1
        return self._waiting[value] if self._uses[value] else self._waiting.pop(value)

    def _before(self, statement: ir.Statement) -> None:
        """Prints the waiting values that the statement would change. They are sorted, as a set's order varies."""
        stale = [value for each in self._changes.get(statement, ()) for value in self._dependants.pop(each, ())]
        for value in sorted(stale, key=self._order.__getitem__):
            if value in self._waiting:
                self.define(value, self._waiting.pop(value))

    def _value(self, value: ir.Operation | ir.Position | ir.Load | ir.Read) -> None:
        depends_on = {source for each in value.inputs if each in self._waiting for source in self._depends_on[each]}
        operands = [self._text(each) for each in value.inputs]
        if isinstance(value, ir.Read):
            code, depends_on = self.named[value.variable], {value.variable}
        else:
            code = self.expression(value, operands)
            depends_on |= {_MEMORY} if isinstance(value, ir.Load) else set()
        is_name = code.code.replace(".", "_").isidentifier()
        fits = self._uses[value] == 1 and value not in self._used_elsewhere and len(code.code) <= _LONGEST_INLINE
        if not is_name and (value.stated or not fits):
            return self.define(value, code)
        self._waiting[value], self._depends_on[value] = code, depends_on
        self._order[value] = len(self._order)
        for each in depends_on:
            self._dependants[each].append(value)

    def _block(self, block: ir.Block) -> None:
        def move_kind(each: ir.Statement) -> type | None:
            return type(each) if isinstance(each, _ON_MEMORY) and each.memory in self.in_ptx else None

        run: Any
        for kind, run in groupby(block, move_kind):
            if kind is None:
                self._statements(run)
            elif kind is ir.Load:
                self.read_registers(list(run))
            elif kind is ir.Store:
                self.write_registers(list(run))

    def _statements(self, statements: Iterable[ir.Statement]) -> None:
        for statement in statements:
            if isinstance(statement, _PURE):
                if statement not in self.named:
                    self._value(statement)
                continue
            # A loop reads its end and its step in every round, so they too must outlast what it changes.
            operands = [self._text(each) for each in statement.inputs[: 1 if isinstance(statement, ir.For) else None]]
            self._before(statement)
            self._statement(statement, operands)

    def _statement(self, statement: ir.Statement, operands: list[Text]) -> None:
        match statement:
            case ir.Declare(variable):
                self.define(variable, operands[0], mutable=True)
            case ir.Write(variable):
                self.line(self.assignment(self.named[variable].code, operands[0]))
            case ir.DeclareArray(memory):
                self.memory_names[memory] = self.names.fresh(memory.name)
                self.line(self.array_declaration(self.memory_names[memory], memory) + ";")
            case ir.Store() | ir.Atomic() | ir.Collective():
                self.effect(statement, operands)
            case ir.Native() | ir.Address() | ir.Descriptor() | ir.Prefetch():
                self.native(statement, operands)
            case ir.If():
                self._if(statement, operands[0])
            case ir.Loop():
                self.before_loop(statement)
                self._loop(statement)
            case ir.For():
                self.before_loop(statement)
                self._for(statement, operands[0], self._text(statement.end), self._text(statement.step))
            case ir.Jump(keyword):
                self.line(f"{keyword};")
            case ir.SourceLine(span):
                self.source_line = span

    def _inner(self, block: ir.Block) -> list[str]:
        outer, self.lines = self.lines, []
        self.depth += 1
        self._block(block)
        self.depth -= 1
        inner, self.lines = self.lines, outer
        return inner

    def _braced(self, header: str, block: ir.Block) -> None:
        self.line(header + " {")
        self.lines += self._inner(block)
        self.line("}")

    def _if(self, statement: ir.If, condition: Text) -> None:
        then, otherwise = statement.blocks
        if not then:
            condition, then, otherwise = condition.negated(), otherwise, then
        if not otherwise and len(then) == 1 and isinstance(then[0], ir.Jump):
            self._exit_tests[statement] = condition
            return self.line(f"{self.header('if', condition)} {{ {then[0].keyword}; }}")
        self._braced(self.header("if", condition), then)
        if not otherwise:
            return
        lines, margin = self._inner(otherwise), INDENT * (self.depth + 1)
        outermost = [line[len(margin) :] for line in lines if not line.startswith(margin + " ")]
        if isinstance(otherwise[-1], ir.If) and all(line.startswith("}") for line in outermost[1:]):
            self.lines[-1] += " else " + outermost[0]
            self.lines += [line[len(INDENT) :] for line in lines[1:]]
        else:
            self.lines[-1] += " else {"
            self.lines += lines
            self.line("}")

    def _loop(self, loop: ir.Loop) -> None:
        lines = self._inner(loop.body)
        first = next((each for each in loop.body if not isinstance(each, ir.Operation | ir.Read | ir.Load)), None)
        test = self._exit_tests.get(first) if first else None
        if test and lines[0].strip() == f"{self.header('if', test)} {{ break; }}":
            self.line(self.header("while", test.negated()) + " {")
            del lines[0]
        else:
            self.line(self.header("while", None) + " {")
        self.lines += lines
        self.line("}")

    def _for(self, loop: ir.For, start: Text, end: Text, step: Text) -> None:
        counter = self.named[loop.counter] = Text(self.names.fresh(loop.counter.name or "i"))
        if ir.is_constant(loop.step, 1):
            advance = f"{counter}++"
        elif loop.exact:
            advance = f"{counter} += {step}"
        else:
            advance = f"{counter} = {self.safe_step(loop, counter, end, step)}"
        first = self.declaration(counter.code, loop.counter.type, start, True)
        self._braced(f"for ({first}; {text.binary(counter, '<', end)}; {advance})", loop.body)
