"""Blocks and scalars of a wanted type, each with a bound on its size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import isqrt, prod
from random import Random
from typing import NamedTuple

from cubec.compiler.types import BF16, BOOL, E4M3, E5M2, F16, F32, F64, I8, I32, I64, U32, Scalar

from ..tree import Code, code, joined, replaceable
from .digits import Digits
from .memory import Memories, Memory, Position, Shape, all_elements, listed

# Whole numbers up to these are exact. A matrix instruction may keep fewer bits than `f32`, so it has some to spare.
_EXACT = {F64: 1 << 22, F32: 1 << 22, F16: 2048, BF16: 256, E4M3: 16, E5M2: 8}
_LARGEST = _EXACT | {F16: 1 << 15, BF16: 1 << 22, E4M3: 256, E5M2: 1 << 15}
_SUMS = {F16: F32, BF16: F32, E4M3: F32, E5M2: F32, F32: F32, F64: F64, I8: I32, I32: I32}
_MOST_MULTIPLICATIONS = 1 << 22
_FUNCTIONS = {
    "lesser": "fn lesser<T>(a: T, b: T) -> T { if a < b { return a; } b }",
    "halvings": "fn halvings(mut n: i32) -> i32 { let mut count = 0; while n > 1 { n /= 2; count += 1; } count }",
    "look_up": "fn look_up<T>(table: &Array<T>, at: i32) -> T { table[at] }",
    "one_of": "fn one_of<T>(a: T, b: T, at: i32) -> T { let items = [a, b, a]; items[at & 3] }",
    "either": "fn either<B>(is_first: bool, a: B, b: B) -> B { if is_first { return a; } b }",
    "add_to": "fn add_to<B>(total: &mut B, more: B) { *total += more; }",
    "Rows": """struct Rows<const R: usize, const C: usize, const PITCH: usize> { me: usize }
impl<const R: usize, const C: usize, const PITCH: usize> Layout for Rows<R, C, PITCH> {
type Coords = (usize, usize);
type Source = usize;
fn to_source(&self, pos: (usize, usize)) -> usize { (self.me * R + pos.0) * PITCH + pos.1 }
fn shape(&self) -> (usize, usize) { (R, C) }
}""",
    "Pair": "struct Pair<A, B> { a: A, b: B }",
}


def limit_of(element: Scalar) -> int:
    """Up to which arithmetic has one right answer. Integers wrap, so theirs covers the type."""
    return _EXACT[element] if element.is_float else 1 if element is BOOL else 1 << element.bits


def has_arithmetic(element: Scalar) -> bool:
    return element not in (BOOL, E4M3, E5M2)


class Value(NamedTuple):
    code: Code
    element: Scalar
    # None for a scalar.
    shape: Shape | None
    bound: int


@dataclass(eq=False)
class Variable:
    """`bound` holds of all the writes so far. In a loop, later ones count too, and they stay within `limit`."""

    text: Callable[[], str]
    element: Scalar
    shape: Shape | None
    bound: int
    limit: int | None = None
    is_read: bool = False


@dataclass
class Scope:
    # At most, for each time that the scope around runs. None if it is no loop.
    rounds: int | None = None
    counter: Position | None = None
    lines: list[Code] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    found: list[Position] = field(default_factory=list)


class Expressions(Memories):
    def __init__(self, random: Random, wide: Set[str], style: str, is_heavy: bool) -> None:
        super().__init__(random, style, is_heavy)
        self.all_elements = all_elements(wide)
        factors = [each for each in [F16, BF16] * 4 + [F32] * 2 + list(_SUMS) if each in self.all_elements]
        # With few types in each kernel, its values meet.
        self.factor = self.pick(factors + [F64] * 4 * (F64 in factors))
        if self.is_pipelined:
            self.factor = self.pick([F16, BF16] * 3 + [I8, F32] * (not self.is_chained))
        self.other_factor = self.pick([self.factor] * 3 + [self.pick(factors)])
        self.has_products = self.is_pipelined or self.one_in(2)
        self.is_in_place = self.one_in(8 if self.is_pipelined else 4)
        self.elements = [F32, self.pick(self.all_elements), self.pick(self.all_elements)]
        if self.has_products:
            self.elements = [_SUMS[self.factor]] * 3 + [self.factor, self.pick(self.all_elements)]
        self.scopes, self.fuel = [Scope()], 0
        # About how many operations on one element a block takes.
        self.work = 0
        self.functions: dict[str, str] = {}
        self.inputs: list[Memory] = []
        # The buffers that are both read and written, and the reads of them that no write has followed.
        self.scratches: list[Memory] = []
        self.overwritable: list[tuple[Memory, Shape]] = []

    def function(self, name: str) -> str:
        self.functions[name] = _FUNCTIONS[name] + "\n"
        return name

    def element(self, fits: Callable[[Scalar], bool] = lambda _: True) -> Scalar:
        return self.pick([each for each in self.elements if fits(each)] or list(filter(fits, self.all_elements)))

    def say(self, template: str, *holes: object) -> None:
        self.scopes[-1].lines.append(replaceable(code(template + "\n", *holes), ""))

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """What is said goes before the statement that opens the scope of this depth."""
        with self.within(self.scopes[:depth]):
            yield

    @contextmanager
    def within(self, scopes: list[Scope]) -> Iterator[None]:
        outer = self.scopes, self.counters, self.found
        self.scopes, self.counters = scopes, [scope.counter for scope in scopes if scope.counter]
        self.found = [each for scope in scopes for each in scope.found]
        yield
        self.scopes, self.counters, self.found = outer

    def rounds(self) -> int:
        return prod(scope.rounds or 1 for scope in self.scopes)

    def variables(self) -> list[Variable]:
        return [each for scope in self.scopes for each in scope.variables]

    def loops_since(self, variable: Variable) -> list[int]:
        depth = next(at for at, scope in enumerate(self.scopes) if variable in scope.variables)
        return [scope.rounds for scope in self.scopes[depth + 1 :] if scope.rounds is not None]

    def read(self, variable: Variable, counts: bool = True) -> Value:
        """A read `counts` if a wrong element would show in what follows from it."""
        may_change = variable.limit is not None and bool(self.loops_since(variable))
        variable.is_read |= counts and not may_change
        bound = variable.limit if variable.limit and may_change else variable.bound
        return Value(variable.text(), variable.element, variable.shape, bound)

    def named(self, value: Value) -> Value:
        name = self.fresh("v")
        self.say("let $ = $;", name, value.code)
        self.scopes[-1].variables.append(Variable(lambda: name, *value[1:], is_read=True))
        return value._replace(code=name)

    def literal(self, element: Scalar, number: int | None = None) -> Value:
        number = self.pick([1, 2, 3, 0, -1, -2]) if number is None else number
        if element is BOOL:
            return Value("true" if number > 0 else "false", BOOL, None, 1)
        text = f"{abs(number)}{'.0' * element.is_float}{element}"
        is_negative = number < 0 and not str(element).startswith("u")
        return Value(f"(-{text})" if is_negative else text, element, None, max(abs(number), 1))

    def filled(self, value: Value, shape: Shape) -> Value:
        return value._replace(code=code("Block::<$, $, $>::splat($)", value.element, *shape, value.code), shape=shape)

    def made(self, template: str, like: Value, bound: int, *operands: Value | Code) -> Value:
        """A value of the type of `like`. Shrinking may put an operand in its place, or ones."""
        if not like.element.is_float and bound >= limit_of(like.element) // 2:
            bound = limit_of(like.element)
        self.work += prod(like.shape or ()) * self.rounds()
        one = self.literal(like.element, 1)
        simpler = [self.filled(one, like.shape) if like.shape else one]
        simpler += [each for each in operands if isinstance(each, Value) and each[1:3] == like[1:3]]
        text = code(template, *(each.code if isinstance(each, Value) else each for each in operands))
        bound = max(bound, 1)
        return like._replace(
            code=replaceable(text, *(each.code for each in simpler if each.bound <= bound)), bound=bound
        )

    def fitted(self, value: Value, bound: int) -> Value:
        """A remainder keeps more of a wrong value in sight than a clamp does."""
        if value.bound <= bound:
            return value
        modulus = min(self.pick([3, 5, 7]), bound + 1)
        template = f"(($ as i32 % {modulus}) as {value.element})" if value.element.is_float else f"($ % {modulus})"
        return self.made(template, value, modulus - 1, value)

    def cast(self, value: Value, element: Scalar) -> Value:
        if value.element is element:
            return value
        like = value._replace(element=element)
        if element is BOOL:
            return self.made("($ as i32 > 0)", like, 1, value)
        if value.element is BOOL:
            return self.made(f"($ as i32 as {element})", like, 1, value)
        if element.is_float:
            value = self.fitted(value, _LARGEST[element])
            bound = value.bound if value.bound <= _EXACT[element] else 1 << (value.bound - 1).bit_length()
        else:
            wraps = str(element).startswith("u") and str(value.element).startswith("i")
            bound = limit_of(element) if wraps else value.bound
        return self.made(f"($ as {element})", like, bound, value)

    def transposed(self, value: Value) -> Value:
        assert value.shape
        return value._replace(code=code("$.t()", value.code), shape=value.shape[::-1])

    def block(self, element: Scalar, shape: Shape) -> Value:
        self.fuel -= 1
        is_leaf = self.fuel < 0 or self.one_in(4)
        return self.first_that_fits(_LEAVES if is_leaf else _OPERATIONS, element, shape)

    def leaf(self, element: Scalar, shape: Shape) -> Value:
        return self.first_that_fits(_LEAVES, element, shape)

    def operand(self, element: Scalar, shape: Shape | None) -> Value:
        """One that broadcasts to the shape."""
        if shape is None or self.one_in(5):
            return self.scalar(element)
        return self.block(element, self.pick([shape, shape, (shape[0], 1), (1, shape[1])]))

    def load(self, element: Scalar, shape: Shape) -> Value:
        is_scratch = self.is_in_place and self.one_in(2)
        known = [each for each in (self.scratches if is_scratch else self.inputs) if each.element is element]
        if (known := [each for each in known if each.takes(shape)]) and self.one_in(2 if is_scratch else 4):
            memory = self.pick(known)
            origin = self.origin(shape, len(memory.shape), memory)
        elif is_scratch:
            memory, origin = self.output(element, shape, min(limit_of(element), 7))
            self.scratches.append(memory)
        else:
            origin = self.origin(shape, self.rank(shape))
            bound = limit_of(element) if not element.is_float and self.one_in(3) else min(limit_of(element), 3)
            self.inputs.append(memory := self.input(element, self.reach(origin, shape), bound))
        self.overwritable += [(memory, shape)] * is_scratch
        return self.load_from(memory, shape, origin, self.alias(memory) if is_scratch and self.one_in(6) else None)

    def load_from(self, memory: Memory, shape: Shape, origin: list[Position], name: str | None = None) -> Value:
        like = Value("", memory.element, shape, memory.bound)
        if memory.type.startswith("&Array") and self.one_in(3):
            end = self.pick(["", memory.shape[0] * 7 // 8])
            name = f"{memory.name}[{self.pick(['me + 1', 'me', 'me * 8', 'me * 16'])}..{end}]"
        rest = f"::<{shape[0]}, {shape[1]}>({listed(origin)}"
        if not self.one_in(20 if self.is_pipelined else 6):
            return self.made(f"{name or memory.name}.load{rest})", like, memory.bound)
        fill = self.scalar(memory.element) if self.one_in(4) else self.literal(memory.element)
        return self.made(f"{name or memory.name}.load_or{rest}, $)", like, max(memory.bound, fill.bound), fill)

    def _turned_load(self, element: Scalar, shape: Shape) -> Value:
        return self.transposed(self.load(element, shape[::-1]))

    def _variable(self, element: Scalar, shape: Shape) -> Value | None:
        known = [each for each in self.variables() if each.shape in (shape, shape[::-1])]
        if not known:
            return None
        value = self.read(self.pick(known))
        is_turned = value.shape != shape or (shape[0] == shape[1] and self.one_in(3))
        return self.cast(self.transposed(value) if is_turned else value, element)

    def _invariant(self, element: Scalar, shape: Shape) -> Value:
        with self.outside(1 + self.below(max(len(self.scopes) - 1, 1))):
            return self.named(self.block(element, shape))

    def _filled(self, element: Scalar, shape: Shape) -> Value:
        return self.filled(self.operand(element, shape), shape)

    def index(self, shape: Shape, axis: int) -> Value:
        """Positions along an axis, as an `i32`. Most follow from scalars, and some from data."""
        extent = shape[axis]
        along = (1, extent) if axis else (extent, 1)
        like, iota = Value("", I32, along, extent), f"iota::<{along[0]}, {along[1]}>()"
        if self.one_in(3):
            table = self.input(I32, [extent], min(extent, 100))
            value = self.made(
                f"({table.name}.load::<1, {extent}>(0) + {extent // 2})", like._replace(shape=(1, extent)), extent + 100
            )
            return value if axis else self.transposed(value)
        forms = f"{iota} as i32", f"{extent - 1} - {iota} as i32", f"{iota} as i32 / 2", f"{iota} as i32 * 2 - 1"
        return self.made(f"({self.pick(forms)})", like, 2 * extent)

    def indices(self, shape: Shape) -> list[Value]:
        indices = [self.index(shape, 0), self.index(shape, 1)]
        if self.one_in(5):
            indices[self.below(2)] = self.block(I32, shape)
        return indices

    def _gather(self, element: Scalar, shape: Shape) -> Value:
        indices, leading = self.indices(shape), [self.small_position() for _ in range(self.below(2))]
        extents = shape
        if self.one_in(4):
            indices, extents = indices[::-1], shape[::-1]
        known = [each for each in self.scratches if each.element is element and len(each.shape) > 1]
        if known := [each for each in known if max(each.owners, default=-3) < -2]:
            memory = self.pick(known)
            leading = self.origin(shape, len(memory.shape), memory)[:-2]
        else:
            reach = self.reach([*leading, Position("0", 0), Position("0", 0)], extents)
            memory = self.memory(self.fresh("x"), element, reach, min(limit_of(element), 3), f"&Tensor<{element}>")
        at = joined(", ", [each.text for each in leading] + [each.code for each in indices])
        return self.made(f"{memory.name}[$]", Value("", element, shape, 1), memory.bound, at)

    def _by_digits(self, element: Scalar, shape: Shape) -> Value:
        digits, bound = Digits(self, shape, I64 in self.all_elements, may_repeat=True), min(limit_of(element), 3)
        memory = self.memory(self.fresh("x"), element, digits.extents, bound, f"&Tensor<{element}>")
        lets, indices = digits.written(self.functions)
        return self.made(f"({{ {lets} {memory.name}[{indices}] }})", Value("", element, shape, 1), bound)

    def flat_view(self, element: Scalar, shape: Shape, is_written: bool) -> tuple[str, str]:
        """A view of an array whose layout is known at compile time, with a matrix for each block, and an origin."""
        origin = self.origin(shape, 2)
        rows, columns = self.reach(origin, shape)
        pitch = columns + self.pick([-columns % 16] * 3 + [0, -columns % 2])
        length = max((self.me.most + 1) * rows * pitch - self.pick([0, 0, 16, 3]), 0)
        type_ = f"&{'mut ' * is_written}Array<{element}>"
        memory = self.memory(self.fresh("x"), element, [length], min(limit_of(element), 3), type_)
        return f"{memory.name}.view({self.function('Rows')}::<{rows}, {columns}, {pitch}> {{ me }})", listed(origin)

    def _through_layout(self, element: Scalar, shape: Shape) -> Value:
        (view, origin), fill = self.flat_view(element, shape, False), self.literal(element, self.pick([0, 0, 0, 2]))
        text = f"{view}.load_or::<{shape[0]}, {shape[1]}>({origin}, {fill.code})"
        return self.made(text, Value("", element, shape, 1), min(limit_of(element), 3))

    def _positions(self, shape: Shape, axis: int) -> str:
        iota = f"iota::<1, {shape[1]}>()" if axis else f"iota::<{shape[0]}, 1>()"
        start = self.pick([*self.launch, *self.counters * 2, Position(str(self.below(40)), 0)])
        scaled = f"{start.text} * {shape[axis]}" if start.step == 1 and start in self.counters else start.text
        return f"({scaled} + {iota}{self.pick(['', '', '', '', ' * 2', ' / 4'])})"

    def mask(self, shape: Shape) -> Value:
        """A condition on positions, which often holds for a whole block or for none of it."""
        (rows, columns), number = (self._positions(shape, axis) for axis in (0, 1)), self.below(2 * max(shape))
        forms = [
            f"{columns} <= {rows}",
            f"{rows} + {number} > {columns}",
            f"{rows} - {columns} < {number}",
            f"{rows} as i32 - {columns} as i32 >= {-number}",
            f"({columns} <= {rows} + {number}) & ({rows} < {columns} + {number})",
            f"({rows} >= {number}) | !({columns} < {self.argument(number)})",
            f"({rows} + {columns}) % 3 == 0",
        ]
        return self.made(f"({self.pick(forms)})", Value("", BOOL, shape, 1), 1)

    def _positional(self, element: Scalar, shape: Shape) -> Value:
        if self.one_in(3):
            return self.cast(self.mask(shape), element)
        text = self.pick([f"iota::<{shape[0]}, {shape[1]}>()", " - ".join(self._positions(shape, at) for at in (0, 1))])
        return self.cast(self.made(f"(({text}) as i32 % 7)", Value("", I32, shape, 6), 6), element)

    def combined(self, one: Value, other: Value) -> Value:
        """`one` has the shape of the result."""
        element, limit = one.element, limit_of(one.element)
        if element is BOOL:
            return self.made(f"($ {self.pick(['&', '|', '^', '=='])} $)", one, 1, one, other)
        name = self.pick(["+", "+", "-", "*", "min", "max"] + ["^", "/", ">>"] * element.is_integer)
        if element.is_float and name in "+-*":
            small = self.fitted(other, isqrt(limit) if name == "*" else limit // 2)
            one, other = self.fitted(one, limit // small.bound if name == "*" else limit - small.bound), small
        bound = {"+": one.bound + other.bound, "*": one.bound * other.bound}.get(name, max(one.bound, other.bound))
        if name in ("-", "^"):
            bound = one.bound + other.bound if name == "-" and not str(element).startswith("u") else limit
        operands = (other, one) if self.one_in(3) else (one, other)
        return self.made(f"{name}($, $)" if name.isalpha() else f"($ {name} $)", one, bound, *operands)

    def _binary(self, element: Scalar, shape: Shape) -> Value | None:
        if element in (E4M3, E5M2):
            return None
        return self.combined(self.block(element, shape), self.operand(element, shape))

    def _with_itself(self, element: Scalar, shape: Shape) -> Value | None:
        """As in `x + x.t()` and `x - x.row_max()`."""
        if element in (E4M3, E5M2):
            return None
        value = self.named(self.block(element, shape))
        if shape[0] == shape[1] and not self.one_in(3):
            return self.combined(value, self.transposed(value))
        return self.combined(value, self.cast(self.reduced(value, self.pick([0, 1, 1, None])), element))

    def _unary(self, element: Scalar, shape: Shape) -> Value | None:
        if not has_arithmetic(element):
            return None
        value = self.block(element, shape)
        # Rounded, these are exact. They make an infinity or a NaN of whatever pads a block.
        if element is F32 and self.one_in(2):
            if self.one_in(2):
                return self.made("round(exp2(min(abs($), 4.0)))", value, 16, value)
            return self.made("round(12.0 / clamp(abs($), 1.0, 4.0))", value, 12, value)
        return self.made("(!$)" if str(element).startswith("u") else self.pick(["abs($)", "(-$)"]), value,
                         limit_of(element) if str(element).startswith("u") else value.bound, value)  # fmt: skip

    def _select(self, element: Scalar, shape: Shape) -> Value:
        condition = self.mask(shape) if not self.one_in(3) else self.operand(BOOL, shape)
        one, other = self.block(element, shape), self.operand(element, shape if self.one_in(3) else None)
        operands = (other, one) if self.one_in(3) else (one, other)
        return self.made("select($, $, $)", one, max(one.bound, other.bound), condition, *operands)

    def _compare(self, element: Scalar, shape: Shape) -> Value | None:
        if element is not BOOL:
            return None
        one = self.block(self.element(has_arithmetic), shape)
        template = f"($ {self.pick(['<', '>=', '==', '!='])} $)"
        return self.made(template, one._replace(element=BOOL), 1, one, self.operand(one.element, shape))

    def _cast(self, element: Scalar, shape: Shape) -> Value:
        return self.cast(self.block(self.element(), shape), element)

    def _transpose(self, element: Scalar, shape: Shape) -> Value:
        return self.transposed(self.block(element, shape[::-1]))

    def _map(self, element: Scalar, shape: Shape) -> Value:
        name = self.function(self.pick(["halvings", "look_up", "one_of"] + ["lesser"] * has_arithmetic(element)))
        if name == "halvings":
            value = self.block(I32, shape)
            return self.cast(self.made("map(halvings, $)", value, 31, value), element)
        if name == "look_up":
            table = self.memory(self.fresh("x"), element, [3], min(limit_of(element), 3), f"&Array<{element}>")
            like = Value("", element, shape, table.bound)
            return self.made(f"map(look_up, {table.name}, $)", like, table.bound, self.block(I32, shape))
        operands = [self.block(element, shape), self.operand(element, shape)]
        bound = max(each.bound for each in operands)
        operands += [self.operand(I32, shape)] if name == "one_of" else []
        return self.made(f"map({name}{', $' * len(operands)})", operands[0], bound, *operands)

    def _branch(self, element: Scalar, shape: Shape) -> Value:
        condition, one, other = self.condition(), self.block(element, shape), self.leaf(element, shape)
        template = "(if $ { $ } else { $ })" if not self.one_in(3) else self.function("either") + "($, $, $)"
        return self.made(template, one, max(one.bound, other.bound), condition, one, other)

    def reduced(self, value: Value, axis: int | None) -> Value:
        assert value.shape
        (rows, columns), prefix = value.shape, {0: "column_", 1: "row_", None: ""}[axis]
        count, shape = {0: (rows, (1, columns)), 1: (columns, (rows, 1)), None: (rows * columns, None)}[axis]
        if value.element in (E4M3, E5M2):
            value = self.cast(value, F32)
        like = value._replace(shape=shape)
        if value.element is BOOL:
            return self.made(f"$.{prefix}{self.pick(['all', 'any'])}()", like, 1, value)
        name = self.pick(["sum", "sum", "sum", "max", "min", "argmax", "argmin"])
        if name == "sum":
            value, total = self._summable(value, count)
            return self.made(f"$.{prefix}sum()", like._replace(element=total), value.bound * count, value)
        if name.startswith("arg"):
            return self.made(f"($.{prefix}{name}() as u32)", like._replace(element=U32), count, value)
        if name == "max" and value.element is F32 and self.one_in(2):
            template = f"max(select($, $, f32::NEG_INFINITY).{prefix}max(), -9.0)"
            return self.made(template, like, max(value.bound, 9), self.mask(value.shape), value)
        return self.made(f"$.{prefix}{name}()", like, value.bound, value)

    def _summable(self, value: Value, count: int) -> tuple[Value, Scalar]:
        if not value.element.is_float:
            return value, value.element
        return self.fitted(value, _EXACT[F32] // count), _SUMS[value.element]

    def _reduction(self, element: Scalar, shape: Shape) -> Value | None:
        if 1 not in shape:
            return None
        axis = self.pick([at for at in (0, 1) if shape[at] == 1])
        size = self.size(max(shape))
        whole = self.block(self.pick([element, self.element()]), (shape[0], size) if axis else (size, shape[1]))
        return self.cast(self.reduced(whole, axis), element)

    def _scan(self, element: Scalar, shape: Shape) -> Value | None:
        if not has_arithmetic(element):
            return None
        axis = self.below(2)
        value, total = self._summable(self.block(element, shape), shape[axis])
        template = f"$.{('column', 'row')[axis]}_cumsum()"
        return self.cast(self.made(template, value._replace(element=total), value.bound * shape[axis], value), element)

    def _factor(self, element: Scalar, shape: Shape) -> Value:
        self.fuel -= 1
        if self.is_pipelined and not self.one_in(20 if self.is_chained else 3):
            return self.first_that_fits(_FACTORS[:4], element, shape)
        return self.first_that_fits(_FACTORS if self.fuel > 0 else _FACTORS[:5], element, shape)

    def _rounded_sums(self, element: Scalar, shape: Shape) -> Value:
        """As attention has them between its two products."""
        self.fuel = 0
        sums = self.product(_SUMS[element], shape) or self.leaf(_SUMS[element], shape)
        if self.one_in(3):
            sums = self.made(
                "select($, $, $)", sums, sums.bound + 3, self.mask(shape), sums, self.literal(sums.element)
            )
        if self.one_in(2):
            sums = self.named(sums)
            sums = self.combined(sums, self.cast(self.reduced(sums, self.pick([1, 1, 1, 0])), sums.element))
        return self.cast(sums, element)

    def product(self, element: Scalar, shape: Shape, bound: int = _EXACT[F32]) -> Value | None:
        """Within the bound, if that can be."""
        (rows, columns), factor = shape, self.pick([self.factor, self.other_factor])
        depth = self.size(rows, columns)
        if not self.has_products or rows * columns * depth > _MOST_MULTIPLICATIONS or depth > bound:
            return None
        is_chain = self.fuel > 0 and (self.is_chained or self.one_in(8))
        left = (self._rounded_sums if is_chain else self._factor)(factor, (rows, depth))
        if rows == columns and self.one_in(8):
            left = self.named(self.fitted(left, isqrt(bound // depth)))
            right = left if depth == rows and self.one_in(2) else self.transposed(left)
        else:
            left, right = self.named(left) if self.one_in(4) else left, self._factor(factor, (depth, columns))
        is_tf32 = factor is F32 and self.one_in(2)
        if is_tf32:
            left, right = self.fitted(left, 1024), self.fitted(right, 1024)
        if factor.is_float and left.bound * right.bound * depth > bound:
            right = self.fitted(right, isqrt(bound // depth))
            left = self.fitted(left, bound // depth // right.bound)
        self.work += rows * columns * depth * self.rounds() // (16 if factor.bits >= 32 else 256)
        like, template = Value("", _SUMS[factor], shape, 1), "$.matmul_tf32($)" if is_tf32 else "($ @ $)"
        return self.cast(self.made(template, like, left.bound * right.bound * depth, left, right), element)

    def scalar(self, element: Scalar) -> Value:
        kind = self.below(8)
        if kind == 7 and (known := [each for each in self.variables() if each.shape is None]):
            return self.cast(self.read(self.pick(known)), element)
        if kind == 6 and self.fuel > 0:
            return self.cast(self.reduced(self._some_block(), None), element)
        if kind == 5 and self.scratches:
            memory = self.pick(self.scratches)
            return self.cast(Value(self.cell(memory), memory.element, None, memory.bound), element)
        if kind == 4:
            position = self.small_position()
            return self.cast(Value(f"({position.text} as i32)", I32, None, max(position.most, 1)), element)
        return self.literal(element)

    def cell(self, memory: Memory) -> str:
        """One element of this block's part."""
        return f"{memory.name}[{', '.join(each.text for each in self.origin((1, 1), len(memory.shape), memory))}]"

    def _some_block(self) -> Value:
        known = [each for each in self.variables() if each.shape]
        if known and not self.one_in(3):
            return self.read(self.pick(known), counts=False)
        return self.block(self.element(), self.shape())

    def condition(self) -> Code:
        if self.one_in(3):
            return code("$ as i32 % 2 == 0", self.cast(self.reduced(self._some_block(), None), I32).code)
        counters = [Position(f"{each.text} / {each.step}" if each.step > 1 else each.text, 0) for each in self.counters]
        position = self.pick([self.me, self.picked(), *counters * 2])
        return f"({position.text}) {self.pick(['== 1', '> 0', '!= 2', '>= 2', '% 2 == 0'])}"


_LEAVES = [
    (6, Expressions.load),
    (2, Expressions._turned_load),
    (10, Expressions._variable),
    (1, Expressions._gather),
    (2, Expressions._by_digits),
    (1, Expressions._through_layout),
    (1, Expressions._filled),
    (1, Expressions._positional),
]
_OPERATIONS = [
    (2, Expressions._cast),
    (6, Expressions._binary),
    (3, Expressions._with_itself),
    (1, Expressions._unary),
    (3, Expressions._select),
    (6, Expressions._compare),
    (1, Expressions._transpose),
    (1, Expressions._map),
    (1, Expressions._branch),
    (1, Expressions._invariant),
    (12, Expressions._reduction),
    (1, Expressions._scan),
    (8, Expressions.product),
]
_FACTORS = [
    (8, Expressions.load),
    (5, Expressions._turned_load),
    (4, Expressions._by_digits),
    (1, Expressions._through_layout),
    (4, Expressions._variable),
    (1, Expressions._gather),
    (1, Expressions._map),
    (3, Expressions.block),
    (2, Expressions._invariant),
    (2, Expressions.product),
]
