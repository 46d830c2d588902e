"""Loops, branches, variables and stores, and the whole kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from math import prod
from random import Random

from cubec.compiler.types import BOOL, F32, I32, I64, U32, Scalar

from ..compare import by_features
from ..tree import Code, code, joined, replaceable
from .digits import Digits
from .expressions import Expressions, Scope, Value, Variable, has_arithmetic, limit_of
from .kernel import BlockKernel
from .memory import STYLES, Memory, Position, Shape, listed

_MOST_ROUNDS = 12
# A short kernel compiles fast, and its failure is easy to read.
_MOST_CHARACTERS = 800
# The interpreter takes seconds for more, when it runs every unit.
_USUAL_WORK = 300_000


def seeded(seed: int, devices: Sequence[str]) -> Iterator[tuple[BlockKernel, list[str]]]:
    for wide, names in by_features(seed, devices).items():
        yield _short_kernel(Random(seed), wide), names


def _short_kernel(random: Random, wide: Set[str]) -> BlockKernel:
    style, is_heavy = random.choice(STYLES), random.randrange(12) == 0
    while True:
        writer = _Statements(random, wide, style, is_heavy)
        is_short, work = len(str(writer.write())) <= _MOST_CHARACTERS, writer.work * (1 + writer.me.most // 16)
        if is_short and work <= _USUAL_WORK * (8 if is_heavy else 2 if writer.is_pipelined else 1):
            return writer.kernel()


class _Statements(Expressions):
    def write(self) -> Code:
        self.statements_left = self.pick([1, 2, 2, 3, 3, 4, 4, 5])
        if self.is_pipelined:
            self.statements_left -= 1
            self._loop()
        while self.statements_left > 0:
            self._statement()
        self._close()
        return joined("", self.scopes[0].lines)

    def kernel(self) -> BlockKernel:
        # An argument that does not fit in 32 bits gives every `usize` 64.
        if I64 in self.all_elements and self.one_in(12):
            self.argument(1 << 33)
        hints = [f", cube_dim = {self.pick([32, 64, 96, 128, 128, 256, 256, 384, 512, 1, 50])}"] * self.one_in(5)
        hints += [f", stages = {self.pick([1, 2, 2, 3, 4, 7])}"] * self.one_in(4)
        functions, parameters, hints = (
            joined("", [replaceable(each, "") for each in texts])
            for texts in (self.functions.values(), [f"{each}, " for each in self.parameters()], hints)
        )
        tree = code(
            "$#[launch($$)]\n#[allow(wrapping)]\nkernel fn main($) {\n$$}\n",
            *(functions, self.geometry, hints, parameters, self.opening, joined("", self.scopes[0].lines)),
        )
        return BlockKernel(tree, *self.arrays(), self.scalars)

    def _statement(self) -> None:
        self.statements_left -= 1
        self.fuel = self.pick([1, 2, 3, 4, 5])
        self.first_that_fits(_IN_LOOPS if self.counters else _STATEMENTS)
        if self.overwritable and not self.one_in(4):
            self._overwrite(*self.overwritable.pop(self.below(len(self.overwritable))))

    def _close(self) -> None:
        """Whatever nothing has read since it was written is stored, so that it counts."""
        self.fuel = 0
        for variable in self.scopes[-1].variables:
            if not variable.is_read:
                value = self.read(variable)
                self._store(value if value.shape else self.filled(value, (1, 1)))

    def _body(self, scope: Scope, last: Callable[[], object] | None = None) -> Code:
        with self.within([*self.scopes, scope]):
            only_adds = scope.counter and self.is_pipelined and self.one_in(2)
            for _ in range(0 if only_adds else self.pick([0, 0, 1] if last else [1, 1, 2, 3])):
                self._statement()
                if self.statements_left < 0:
                    break
            if scope.counter and not any("=" in str(line) or "store" in str(line) for line in scope.lines):
                self._accumulate()
            self._close()
            if last:
                last()
        return joined("", scope.lines)

    def _loop(self) -> bool | None:
        most = (2 if self.is_large or self.me.most > 6 else _MOST_ROUNDS) // self.rounds()
        if len(self.scopes) > 2 or not most:
            return None
        count, kind = min(self.pick([0, 1, 2, 2, 3, 3, 4, 5, 9, 12]), most), self.below(8)
        name, step = self.fresh("i"), self.pick([1, self.size()])
        end = max(count * step - self.below(step) * self.below(2), 0)
        text = str(end) if kind == 0 else self.argument(end)
        if kind == 1:
            text = f"min({text}, (me + 1) * {step})"
        elif kind == 2:
            text = f"min({text}, {self.picked().text} * {step})"
        elif kind == 3 and self.one_in(2):
            text = code(
                f"min({text}, $ as usize % 4 * {step})", self.cast(self.reduced(self._some_block(), None), U32).code
            )
        start, by = self.pick([0, 0, 0, step]), self.argument(step) if self.one_in(8) else step
        body = self._body(Scope(max(count, 1), Position(name, max(count - 1, 0) * step, step)))
        # Each makes the counter take the same values.
        first, take = f"let mut next_{name}: usize = {start};\n", f"let {name} = next_{name};\nnext_{name} += {by};\n"
        label = f"'{name}: " * (f"'{name};" in str(body))
        forms = [f"{label}for {name} in ({start}usize..$).step_by({by}) {{\n"] * 12 + [
            f"{label}for {name} in ({start}usize..$).step_by({by}).rev() {{\n",
            f"{label}for j in ({start - step}..$ as i32 - {step}).step_by({by} as i32) {{\n"
            f"let {name} = (j + {step}) as usize;\n",
            f"{label}for j in ({start + 1}usize..=$).step_by({by}) {{\nlet {name} = j - 1;\n",
            f"{first}{label}for _ in ({start}usize..$).step_by({by}) {{\n{take}",
            f"{first}{label}while next_{name} < $ {{\n{take}",
            f"{first}{label}loop {{\nif next_{name} >= $ {{ break; }}\n{take}",
        ]
        self.say(self.pick(forms).replace(".step_by(1)", "") + "$}", text, body)
        return True

    def _if(self) -> bool | None:
        if len(self.scopes) > 3:
            return None
        condition, body = self.condition(), self._body(Scope())
        other = replaceable(code(" else {\n$}", self._body(Scope())), "") if self.one_in(3) else ""
        self.say("if $ {\n$}$", condition, body, other)
        return True

    def _exit(self) -> bool:
        word = self.pick(["break", "continue"] * 2 * bool(self.counters) + ["return"])
        word += f" '{self.counters[0].text}" if word != "return" and len(self.counters) > 1 and self.one_in(2) else ""
        self.statements_left += 1
        self.say("if $ {\n$}", self.condition(), self._body(Scope(), lambda: self.say(f"{word};")))
        self._statement()
        return True

    def _let(self) -> bool:
        self.named(self.block(self.element(), self.shape()))
        self.scopes[-1].variables[-1].is_read = False
        return True

    def _find(self) -> bool:
        """An origin that depends on a block."""
        position = Position(self.fresh("p"), 2)
        self.say("let $ = $ as usize % 3;", position.text, self.cast(self.reduced(self._some_block(), None), U32).code)
        self.scopes[-1].found.append(position)
        self.found.append(position)
        self._statement()
        return True

    def _declare(self, element: Scalar, shape: Shape | None) -> Variable:
        """A variable that can change: alone, in a struct or in an array."""
        first = self.fitted(self.leaf(element, shape) if shape and self.one_in(3) else self.literal(element), 4)
        first = self.filled(first, shape) if shape and not first.shape else first
        name, kind = self.fresh("a"), self.below(8)

        def text() -> str:
            if kind == 7:
                return f"{name}[{self.pick([self.below(2), f'({self.small_position().text}) % 2'])}]"
            return f"{name}.a" if kind == 6 else name

        pair = f"{self.function('Pair')} {{ a: $, b: me }}" if kind == 6 else "$"
        self.say(f"let mut {name} = {'[$; 2]' if kind == 7 else pair};", first.code)
        # Half, so that it can still be added to something.
        limit = limit_of(element) // 2 if element.is_float else limit_of(element)
        variable = Variable(text, element, shape, first.bound if element.is_float else limit, limit)
        self.scopes[-1].variables.append(variable)
        return variable

    def _target(self, fits: Callable[[Scalar], bool]) -> Variable:
        known = [each for each in self.variables() if each.limit and fits(each.element)]
        if known and self.one_in(2):
            return self.pick(known)
        with self.outside(1 + self.below(max(len(self.scopes) - 1, 1))):
            if self.is_pipelined and not self.one_in(4):
                return self._declare(self.elements[0], self.shape())
            return self._declare(self.element(fits), None if self.one_in(12) else self.shape())

    def _keep(self, variable: Variable) -> None:
        """Now and then its value from before a write is used after it."""
        if self.one_in(10):
            self.named(self.read(variable, counts=False))
            self.scopes[-1].variables[-1].is_read = False

    def _accumulate(self) -> bool | None:
        variable = self._target(has_arithmetic)
        element, shape, rounds = variable.element, variable.shape, prod(self.loops_since(variable))
        assert variable.limit
        room = (variable.limit - variable.bound) // (2 * rounds) if element.is_float else variable.limit
        if room < 1:
            return None
        self._keep(variable)
        self.fuel += 1
        more = (
            shape
            and not self.one_in(12 if self.is_pipelined else 5)
            and self.product(element, shape, min(room, limit_of(F32)))
        )
        more = self.fitted(more or self.operand(element, shape), room)
        text, kind = variable.text(), self.below(16 if self.is_pipelined else 8)
        if kind == 7 and more.shape == shape:
            self.say(f"{self.function('add_to')}(&mut {text}, $);", more.code)
        elif kind in (6, 14, 15):
            self.say(f"{text} = {text} * $ + $;", self.fitted(self.operand(element, shape), 1).code, more.code)
        elif kind == 5 and shape and shape[0] == shape[1]:
            self.say(f"{text} = $ + {text}.t();", more.code)
        else:
            self.say(f"{text} {'-' if kind == 4 else '+'}= $;", more.code)
        variable.bound, variable.is_read = min(variable.bound + more.bound * rounds, variable.limit), False
        if self.has_products and self.one_in(5):
            self.fuel = 1
            self._accumulate()
        return True

    def _assign(self) -> bool | None:
        variable = self._target(lambda _: True)
        assert variable.limit
        room = (variable.limit - variable.bound) // 2 if variable.element.is_float else variable.limit
        if room < 1:
            return None
        self._keep(variable)
        value = self.block(variable.element, variable.shape) if variable.shape else self.scalar(variable.element)
        value = self.fitted(value, room)
        self.say("$ = $;", variable.text(), value.code)
        variable.bound, variable.is_read = min(variable.bound + value.bound, variable.limit), False
        return True

    def _store(self, value: Value | None = None) -> bool:
        value = value or self.block(self.element(), self.shape())
        assert value.shape
        if self.one_in(3):
            value = self.cast(value, self.element(lambda each: each is not BOOL))
        if self.one_in(8):
            value = self.transposed(value)
        if self.one_in(6):
            return self._store_by_digits(value) if self.below(3) else self._store_through_layout(value)
        memory, origin = self.output(value.element, value.shape, 3)
        self.say(f"{memory.name}.store($, {listed(origin)});", value.code)
        return True

    def _store_by_digits(self, value: Value) -> bool:
        assert value.shape
        digits, type_ = Digits(self, value.shape, I64 in self.all_elements, False), f"&mut Tensor<{value.element}>"
        memory = self.memory(self.fresh("y"), value.element, [self.me.most + 1, *digits.extents], 3, type_)
        lets, indices = digits.written(self.functions)
        self.say(f"{{ {lets} {memory.name}[me, {indices}] = $; }}", value.code)
        return True

    def _store_through_layout(self, value: Value) -> bool:
        assert value.shape
        view, origin = self.flat_view(value.element, value.shape, True)
        self.say(f"{view}.store($, {origin});", value.code)
        return True

    def _overwrite(self, memory: Memory, shape: Shape) -> None:
        self.fuel = self.below(2)
        kind, origin = self.below(6), self.origin(shape, len(memory.shape), memory)
        if kind == 5:
            self.say("$ = $;", self.cell(memory), self.fitted(self.scalar(memory.element), memory.bound).code)
            return
        value = self.block(memory.element, shape)
        if kind < 3 and has_arithmetic(memory.element):
            value = self.combined(self.load_from(memory, shape, self.origin(shape, len(origin), memory)), value)
        value = self.fitted(value, memory.bound)
        if kind == 4 and len(origin) > 1 and max(memory.owners, default=-3) < -2:
            self._scatter_to(memory, origin, value)
        else:
            self.say(f"{memory.name}.store($, {listed(origin)});", value.code)

    def _scatter_to(self, memory: Memory, origin: list[Position], value: Value) -> None:
        """No two elements go to one position."""
        assert value.shape
        at = [each.text for each in origin[:-2]]
        for extent, along in zip(value.shape, ("{}, 1", "1, {}"), strict=True):
            iota = f"iota::<{along.format(extent)}>()"
            at.append(self.pick([iota, f"{extent - 1} - {iota}", f"{iota} * 2", f"({iota} + me + 3) % {extent}"]))
        self.say(f"{memory.name}[{', '.join(at)}] = $;", value.code)

    def _scatter(self) -> bool:
        value = self.block(self.element(), self.shape())
        assert value.shape
        origin = [self.me, Position("0", 0), Position("0", 0)]
        type_ = f"&mut Tensor<{value.element}>"
        memory = self.memory(self.fresh("y"), value.element, self.reach(origin, value.shape), 3, type_)
        self._scatter_to(memory, origin, value)
        return True

    def _add_atomically(self) -> bool:
        """All blocks add to one buffer."""
        element, shape = self.pick([F32, I32, U32]), self.shape()
        value, origin = self.cast(self.block(self.element(), shape), element), self.origin(shape, 2)
        memory = self.memory(self.fresh("y"), element, self.reach(origin, shape), 3, f"&mut Tensor<Atomic<{element}>>")
        if element is F32:
            value = self.fitted(value, limit_of(F32) // (self.rounds() * (self.me.most + 1)))
        elif self.one_in(2):
            self.say(f"{memory.name}[$, $] += $;", *(each.code for each in self.indices(shape)), value.code)
            return True
        self.say(f"{memory.name}.add($, {listed(origin)});", value.code)
        if element is not F32 and self.one_in(2):
            self.say(f"{memory.name}[0, 0].fetch_add($);", self.scalar(element).code)
        return True

    def _count_atomically(self) -> bool:
        """Each block has its own atomics, so what they give is known."""
        element, shape = self.pick([I32, U32]), self.shape()
        memory, origin = self.output(element, shape, limit_of(element), is_atomic=True)
        self.say(f"{memory.name}.{self.pick(['add', 'store'])}($, {listed(origin)});", self.block(element, shape).code)
        self.named(Value(f"{self.cell(memory)}.fetch_add(2)", element, None, memory.bound))
        self.named(self.load_from(memory, shape, self.origin(shape, len(origin), memory)))
        for variable in self.scopes[-1].variables[-2:]:
            variable.is_read = False
        return True


_STATEMENTS = [
    (10, _Statements._store),
    (8, _Statements._let),
    (18, _Statements._loop),
    (3, _Statements._if),
    (2, _Statements._exit),
    (3, _Statements._accumulate),
    (2, _Statements._assign),
    (2, _Statements._find),
    (1, _Statements._scatter),
    (1, _Statements._add_atomically),
    (1, _Statements._count_atomically),
]
_IN_LOOPS = [
    (24, _Statements._accumulate),
    (4, _Statements._store),
    (4, _Statements._let),
    (4, _Statements._loop),
    (4, _Statements._if),
    (5, _Statements._exit),
    (4, _Statements._assign),
    (2, _Statements._find),
    (1, _Statements._scatter),
    (1, _Statements._add_atomically),
    (1, _Statements._count_atomically),
]
