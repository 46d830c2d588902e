"""Forwards what variables hold to their reads, and unrolls short loops and those that keep arrays from registers."""

from __future__ import annotations

from collections import Counter
from math import inf

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.ir.static import needed, static_values
from cubec.compiler.passes.prune import prune

_REGISTER_VALUES = 512
_UNROLLED_LOOP_SIZE = 24_000
_UNROLLED_KERNEL_SIZE = 150_000
# Of one short loop, and what all of them may add to a kernel.
_SHORT_ROUNDS, _SHORT_SIZE, _SHORT_GROWTH = 16, 3000, 6000


def simplify(body: ir.Block, unroll: bool = False, unroll_short: bool = False) -> ir.Block:
    unrolled = _worth_unrolling(body) if unroll else set()
    simplifier = _Simplifier(body, unrolled)
    if unroll_short:
        _short_loops(body, with_short := set(unrolled))
        if with_short != unrolled and (longer := _Simplifier(body, with_short)).size <= simplifier.size + _SHORT_GROWTH:
            simplifier = longer
    return prune(simplifier.run(body))


def fits_registers(array: ir.Memory) -> bool:
    """A larger array is left in memory, where a compiler would spill it anyway."""
    return array.length * types.lanes_of(array.element) <= _REGISTER_VALUES


def _worth_unrolling(body: ir.Block) -> set[ir.Counter]:
    """The counters that, once constant, make every index of some local array or line constant."""
    static, wanted = static_values(body), dict[object, set[ir.Counter]]()
    stays_in_memory: set[object] = set()
    for statement in ir.walk(body):
        match statement:
            case ir.Operation(operation="lane" | "with_lane"):
                wanted[statement] = set(needed(static, statement.operands[1]) or ())
            case ir.Load(memory=memory) | ir.Store(memory=memory) if memory.space == "local":
                counters = needed(static, statement.index)
                wanted.setdefault(memory, set()).update(counters or ())
                if counters is None or not fits_registers(memory):
                    stays_in_memory.add(memory)
    return {counter for storage, counters in wanted.items() if storage not in stays_in_memory for counter in counters}


def _short_loops(block: ir.Block, found: set[ir.Counter]) -> float:
    """Finds those that reach memory, whose checks and neighbours then show. Gives the block's size once unrolled."""
    size: float = len(block)
    for statement in block:
        inner = sum(_short_loops(each, found) for each in statement.blocks)
        if isinstance(statement, ir.Loop | ir.Collective | ir.Native | ir.DeclareArray):
            inner = inf
        elif isinstance(statement, ir.For):
            rounds = _rounds(statement.inputs)
            inner = inner * rounds if rounds and rounds <= _SHORT_ROUNDS and not statement.stays_rolled else inf
            if inner <= _SHORT_SIZE and any(isinstance(each, ir.Access) for each in ir.walk(statement.body)):
                found.add(statement.counter)
        size += inner
    return size


class _Simplifier(Rewriter):
    keeps_hints = True

    def __init__(self, body: ir.Block, unrolled: set[ir.Counter]) -> None:
        super().__init__()
        self.unrolled = unrolled
        self.writes = Counter(each.variable for each in ir.walk(body) if isinstance(each, ir.Write))
        self.written: dict[ir.Statement, set[ir.Variable]] = {}
        self.sizes: dict[ir.Statement, int] = {}
        # The block that declares each variable that nothing has read or written yet.
        self.untouched: dict[ir.Variable, ir.Block] = {}
        _, self.size = self._measure(body)

    def _measure(self, block: ir.Block) -> tuple[set[ir.Variable], int]:
        """The variables that a block writes, and its size once unrolled."""
        written: set[ir.Variable] = set()
        size = len(block)
        for statement in block:
            if isinstance(statement, ir.Write):
                written.add(statement.variable)
            for inner in statement.blocks:
                variables, inner_size = self._measure(inner)
                self.written.setdefault(statement, set()).update(variables)
                self.sizes[statement] = inner_size
                written |= variables
                is_unrolled = isinstance(statement, ir.For) and statement.counter in self.unrolled
                size += inner_size * (_rounds(statement.inputs) or 1 if is_unrolled else 1)
        return written, size

    def _holds(self, variable: ir.Variable, value: ir.Value) -> None:
        # The output is easier to read if a variable that the user keeps changing is itself read back.
        is_plain = isinstance(value, ir.Constant) or not variable.name or not self.writes[variable]
        self.build.remember(variable, value if is_plain else None)

    def _forget(self, statement: ir.Statement) -> None:
        for variable in self.written[statement]:
            if self.build.known.get(variable):
                self.build.remember(variable, None)

    def declare(self, old: ir.Declare) -> None:
        super().declare(old)
        value = self.value(old.value)
        if not self.writes[old.variable] and not (value.name or isinstance(value, ir.Constant)):
            value.name = old.variable.name
        self.untouched[old.variable] = self.build.block
        self._holds(old.variable, value)

    def write(self, old: ir.Write) -> None:
        value = self.value(old.value)
        if self.untouched.get(old.variable) is self.build.block:
            # Its first value was never seen, so it is declared here instead, and the first declaration is pruned.
            self.variables[old.variable] = self.build.declare(old.variable.name, value)
        elif self.build.known.get(old.variable) is not value:
            self.untouched.pop(old.variable, None)
            super().write(old)
        self._holds(old.variable, value)

    def read(self, old: ir.Read) -> ir.Value | None:
        if not self.build.known.get(old.variable):
            self.untouched.pop(old.variable, None)
            # The result of an `if` or a `match` takes the name that it is bound to.
            variable = self.variables[old.variable]
            variable.name = variable.name or old.name
            self.build.remember(old.variable, super().read(old))
        value: ir.Value = self.build.known[old.variable]
        return value

    def branch(self, old: ir.If) -> None:
        is_decided = isinstance(self.value(old.condition), ir.Constant)
        super().branch(old)
        if not is_decided:
            self._forget(old)

    def scope(self, old: ir.Scope) -> None:
        super().scope(old)
        self._forget(old)

    def loop(self, old: ir.Loop) -> None:
        self._forget(old)
        super().loop(old)

    def count(self, old: ir.For) -> None:
        bounds = self.all(old.inputs)
        rounds = _rounds(bounds)
        size = (rounds or 0) * self.sizes[old]
        fits = size <= _UNROLLED_LOOP_SIZE and self.build.size + size <= _UNROLLED_KERNEL_SIZE
        if rounds is None or not (rounds <= 1 or (old.counter in self.unrolled and fits)):
            self._forget(old)
            return super().count(old)
        start, _, step = (each.value for each in bounds if isinstance(each, ir.Constant))
        for round_ in range(rounds):
            self.values[old.counter] = self.build.constant(old.counter.type, start + round_ * step)
            self.block(old.body)


def _rounds(bounds: tuple[ir.Value, ...]) -> int | None:
    match bounds:
        case ir.Constant(value=start), ir.Constant(value=end), ir.Constant(value=step) if step > 0:
            return max(0, int(-((start - end) // step)))
    return None
