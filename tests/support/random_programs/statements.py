"""Random statements and helper functions. Every loop ends within a few rounds, and every variable is traced."""

from __future__ import annotations

from collections.abc import Callable

from cubec.compiler import ops, types
from cubec.compiler.types import BOOL, U32, Line, Type, scalar_of, scalar_or_none

from . import values
from .context import Helper, Scope, Variable, listed
from .expressions import COMPARISONS, INTEGER_ROWS, Expressions, applied, is_integer
from .tree import Code, code, joined, replaceable

_DEEPEST = 3
_ROUNDED = "add sub mul div rem mod_floor fma sqrt floor ceil trunc round neg abs eq ne lt le gt ge".split()
# Each is well conditioned from 0.25 to 0.75.
_APPROXIMATE = """
    rsqrt cbrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh atanh erf
    erfc sigmoid hypot
    """.split()


def _word(text: str, scalar: types.Scalar) -> str:
    """A `u32` that depends on all of a scalar."""
    if scalar.is_float:
        is_nan = f"is_nan({text} as f32)" if scalar.bits == 8 else f"is_nan({text})"
        return f"select({is_nan}, 1, {_word(f'bitcast::<u{scalar.bits}>({text})', types.UNSIGNED[scalar.bits])})"
    return f"({text} as u32 + ({text} >> 32) as u32 * 3)" if scalar.bits == 64 else f"{text} as u32"


class Statements(Expressions):
    def traced(self, text: str, type_: Type, field: str = "exact") -> str:
        """Statements that mix all of a value into the trace."""
        match type_:
            case types.Scalar():
                return f"trace.{field} = trace.{field} * 16777619 ^ {_word(text, type_)};\n"
            case types.Tuple() | types.Struct():
                parts = zip(getattr(type_, "names", "01"), type_.items, strict=True)
                return "".join(self.traced(f"{text}.{name}", item) for name, item in parts)
            case types.Enum():
                arms = ""
                for at, variant in enumerate(type_.variants):
                    names = [self.fresh("item") for _ in variant.items]
                    body = "".join(map(self.traced, names, variant.items)) or self.traced(f"{at}u32", U32)
                    arms += f"{type_}::{variant.name}{listed(names)} => {{\n{body}}}\n"
                return f"match {text} {{\n{arms}}}\n"
        at = self.fresh("at")
        in_lines = isinstance(type_.element, Line)
        count = type_.lanes if isinstance(type_, Line) else f"{text}.{'lines' if in_lines else 'len'}()"
        return f"for {at} in 0..{count} {{\n{self.traced(f'{text}[{at}]', type_.element, field)}}}\n"

    def body(self, count: int, first: int | None = None) -> Code:
        """Statements, and then the tracing of the variables that they declared, or of those from `first` on."""
        first = len(self.scope.variables) if first is None else first
        statements = [self.statement() for at in range(count) if self.fuel > 0 or at == 0]
        traces = [self.traced(each.text, each.type) for each in self.scope.variables[first:]]
        return joined("", statements + [replaceable(each, "") for each in traces])

    def block(self, count: int, result: Type | None = None) -> Code:
        with self.nested():
            body = self.body(count)
            return code("{\n$$\n}", body, self.expression(result, 2) if result else self._jump())

    def statement(self) -> Code:
        self.fuel -= 1
        rules = _RULES if self.scope.depth < _DEEPEST and self.fuel > 0 else _RULES[:_FLAT]
        return replaceable(self.first_that_fits(rules), "")

    def declare(self, type_: Type, mutable: bool, stem: str = "v") -> str:
        self.scope.variables.append(Variable(self.fresh(stem), type_, mutable))
        return "mut " * mutable + self.scope.variables[-1].text

    def helper(self) -> None:
        outer, result = self.scope, self.any_type(1)
        self.scope = Scope(result=result, depth=1)
        parameters, texts = [], ["trace: &mut Trace"]
        for _ in range(1 + self.below(3)):
            type_, kind, name = (
                self.pick([self.any_type(1), *(each.type for each in outer.variables[-3:])]),
                self.below(6),
                self.fresh("p"),
            )
            type_ = type_ if type_.is_value else self.scalar_type()
            mutable = kind in (1, 2, 3, 5)
            if kind > 1:
                type_ = types.Buffer(type_.element) if isinstance(type_, types.Array) and kind > 3 else type_
            self.scope.variables.append(Variable(f"(*{name})" if kind > 1 else name, type_, mutable))
            parameters.append(types.Reference(type_, mutable) if kind > 1 else type_)
            texts.append(f"{'mut ' * (kind == 1)}{name}: {parameters[-1]}")
        name, body = self.fresh("helper"), self.body(1 + self.below(3))
        self.define(code("fn $($) -> $ {\n$$\n}\n", name, ", ".join(texts), result, body, self.expression(result, 2)))
        self.helpers.append(Helper(name, parameters, result))
        self.scope = outer

    def match(self, arm: Callable[[], Code]) -> Code:
        found = self.place(lambda place: isinstance(place.type, types.Enum))
        if found is None or self.one_in(4):
            subject = code("($ % 6)", self.expression(self.integer_type(), 1))
            patterns = [self.pick(["0", "1 | 3"]), code("$ if $", self.pick(["2..=4", "_"]), self.condition()), "_"]
            return code("match $ {\n$}", subject, joined("", [code("$ => $\n", each, arm()) for each in patterns]))
        arms = []
        for variant in found[1].type.variants:
            with self.nested(depth=self.scope.depth):
                names = [self.declare(item, False) for item in variant.items]
                arms.append(code("$::$$ => $\n", found[1].type, variant.name, listed(names), arm()))
        return code("match $ {\n$}", found[0], joined("", arms))

    def _let(self) -> Code:
        type_ = self.any_type()
        self.fuel -= type_.value_count // 2
        value = self.expression(type_)
        return code("let $ = $;\n", self.declare(type_, not self.one_in(4)), value)

    def _assignment(self) -> Code | None:
        found = self.place(lambda place: place.mutable and place.type.is_value)
        if found is None:
            return None
        operators = ["", "+", "^", "-", "*", "/", "%", "|", "&", "<<", ">>", "", "+", "^"]
        operator = self.pick(operators) if is_integer(found[1].type) else ""
        return code("$ $= $;\n", found[0], operator, self.expression(found[1].type))

    def _trace(self) -> Code:
        return code("trace.exact += $ as u32;\n", self.expression(self.integer_type()))

    def _constant(self) -> Code:
        type_ = types.Array(self.any_type(1), 2 + self.below(3))
        self.fuel -= type_.value_count // 3
        return f"const {self.declare(type_, False, 'TABLE')}: {type_} = {self.literal(type_)};\n"

    def _call_helper(self) -> Code | None:
        if not self.helpers:
            return None
        helper = self.pick(self.helpers)
        value = self.call(helper)
        return code("let $ = $;\n", self.declare(helper.result, False), value)

    def _slice(self) -> Code | None:
        found = self.place(lambda place: isinstance(place.type, types.Array | types.Buffer))
        if found is None:
            return None
        element, mutable = found[1].type.element, found[1].mutable
        value, name = self.slice(element, mutable), self.fresh("part")
        self.scope.variables.append(Variable(f"(*{name})", types.Buffer(element), mutable))
        return code("let $ = $;\n", name, value)

    def _rounded_arithmetic(self) -> Code:
        scalar = self.scalar_type(lambda each: ops.accepts("float", each))
        type_ = self.line_type(scalar) if self.one_in(4) else scalar
        row, name = ops.OPERATIONS[self.pick(_ROUNDED)], self.fresh("rounded")
        value = applied(row, [self.expression(type_, 1) for _ in range(row.operands)])
        result = types.shaped_like(type_, BOOL) if row.result == "bool" else type_
        return code("let $ = $;\n$", name, value, self.traced(name, result, "ieee"))

    def _approximate_arithmetic(self) -> Code:
        row = ops.FUNCTIONS[self.pick(_APPROXIMATE)]
        operands = [code("($ / 32.0 + 0.5)", self.small(types.F32, 0)[0]) for _ in range(row.operands)]
        return code("trace.approximate = $;\n", applied(row, operands))

    def _update(self) -> Code | None:
        return (
            code(self.pick(self.scope.updates), self.index(2), self.expression(U32, 2)) if self.scope.updates else None
        )

    def _jump(self, always: bool = False) -> Code:
        kinds = ["break", "continue"] * 2 * bool(self.scope.loops) + ["return"] * bool(self.scope.result)
        if not kinds or not (always or self.one_in(5)):
            return ""
        kind = self.pick(kinds)
        target = self.expression(self.scope.result, 1) if kind == "return" else self.pick(self.scope.loops)
        return replaceable(code("$ $;", kind, target), "")

    def _exit(self) -> Code | None:
        jump = self._jump(always=True)
        return code("if $ { $ }\n", self.condition(), jump) if jump else None

    def _if(self) -> Code:
        condition, then = self.condition(), self.block(1 + self.below(3))
        otherwise = replaceable(code(" else $", self.block(1 + self.below(2))), "") if self.below(2) else ""
        return replaceable(code("if $ $$\n", condition, then, otherwise), code("$\n", then))

    def _guarded(self) -> Code:
        """A comparison of a named value, whose branches give the range analysis facts to get wrong."""
        scalar = self.integer_type()
        value = self.expression(scalar, 2)
        limit = self.pick([f"{self.below(6)}{scalar}", self.expression(scalar, 0)])
        name, other = self.fresh("v"), self.fresh("v")
        self.scope.variables += [Variable(other, scalar, False), Variable(name, scalar, False)]
        again = f"trace.exact += ({name} {self.pick(COMPARISONS)} {other}) as u32 + min({name}, {other}) as u32;\n"
        template = "let $ = $;\nlet $ = $;\nif $ $ $ {\n$$\n} else {\n$$\n}\n"
        branches = again, self.block(1), again, self.block(self.below(2))
        return code(template, name, value, other, limit, name, self.pick(COMPARISONS), other, *branches)

    def _probed(self) -> Code:
        """Tests values of a few possibilities each, so that units land on the very ends of what the compiler infers."""
        scalar, names = self.integer_type(), [self.fresh("near"), self.fresh("near")]
        base = self.pick([0, 0, -2 * scalar.is_signed, scalar.lowest, scalar.highest - 3])

        def number(start: int = base) -> str:
            return values.literal(scalar, (start + self.below(4)) % 2**scalar.bits)

        def test() -> str:
            return f"{self.pick(names)} {self.pick(COMPARISONS)} {self.pick([number(), number(), *names])}"

        def probe() -> Code:
            row = self.pick([each for each in INTEGER_ROWS if each.operands == 2])
            value = applied(row, [self.pick(names), self.pick([number(0), *names])])
            probed = self.pick([test(), f"{value} {self.pick(COMPARISONS)} {number(self.pick([0, base]))}"])
            return replaceable(f"trace.exact = trace.exact * 3 + ({probed}) as u32;\n", "")

        start = values.literal(scalar, base % 2**scalar.bits)
        lets = [code("let $ = ($ & 3) + $;\n", name, self.expression(scalar, 1), start) for name in names]
        condition = self.pick([test(), test(), f"{test()} && {test()}", f"{test()} || {test()}"])
        branches = [joined("", [probe() for _ in range(3)]) for _ in range(2)]
        return code("$$if $ {\n$} else {\n$}\n", *lets, condition, *branches)

    def _match(self) -> Code:
        return code("$\n", self.match(lambda: self.block(1)))

    def _range(self, scalar: types.Scalar) -> tuple[Code, Code]:
        """What to evaluate first, and a range of at most eight values."""
        kind, dots = self.below(6), self.pick(["..", "..="])
        few = code("($ & 3)", self.expression(scalar, 1))
        step = self.pick([2, 3, code("(1 + $)", few), few])
        prelude: Code = ""
        if kind < 2:
            ends = f"{self.below(2)}{scalar}", self.pick([1 + self.below(4), few])
        elif kind == 2:
            ends = code("($::MAX - $)", scalar, few), f"({scalar}::MAX - {self.below(2)})"
        elif kind == 3:
            ends = f"{scalar}::MIN", code("($::MIN + $)", scalar, few)
        elif kind == 4:
            name = self.fresh("start")
            prelude, ends = code("let $ = $;\n", name, self.expression(scalar, 1)), (name, f"saturating_add({name}, 4)")
        else:
            ends = self.expression(scalar, 1), self.expression(scalar, 1)
            step = code("max($, $::MAX / 3)", self.expression(scalar, 0), scalar)
        forms = [".step_by($)", ".step_by($).rev()", ".rev().step_by($)"]
        form = self.pick(forms if kind == 5 else ["", "", "", ".rev()", *forms])
        return prelude, code(f"($ {dots} $){form}", *ends, *[step] * form.count("$"))

    def _loop(self) -> Code:
        kind, label, scalar = self.below(8), self.fresh("'l"), self.integer_type()
        prelude, opening = "", ""
        items = self.place(lambda place: isinstance(place.type, types.Array | types.Buffer)) if kind == 4 else None
        if kind == 5:
            adapter = self.pick(["", ".rev()", ".step_by(2)"])
            prelude, counted = "#[unroll]\n", f"(0{scalar}..{1 + self.below(3)}){adapter}"
        elif items:
            adapter = self.pick(["", "", ".rev()", ".skip(1)", ".take(2).rev()", ".step_by(2)"])
            is_plain = isinstance(items[1].type, types.Array) and not adapter
            counted = code("($)" if is_plain else f"$.iter(){adapter}.copied()", items[0])
        elif kind < 6:
            prelude, counted = self._range(scalar)
        with self.nested(loops=(*self.scope.loops, label)):
            first = len(self.scope.variables)
            counter = self.declare(items[1].type.element if items else scalar, False, "n")
            header = code("for $ in $", counter, counted) if kind < 6 else "loop"
            if kind >= 6:
                prelude, opening = f"let mut {counter} = 0{scalar};\n", f"{counter} += 1;\n"
            if kind == 6:
                opening += f"if {counter} > {1 + self.below(4)} {{ break; }}\n"
            elif kind == 7:
                with self.nested(loops=()):
                    header = code("while $ < 4 && ($ < 1 || $)", counter, counter, self.condition())
            body, jump = self.body(1 + self.below(3), first), self._jump() if self.one_in(2) else ""
        return code("$$: $ {\n$$$\n}\n", prelude, label, header, opening, body, jump)

    def _exchange(self) -> Code | None:
        """Each unit writes one element of shared memory, and then reads any."""
        if not (self.scope.uniform and self.has_barriers):
            return None
        type_, name = self.any_type(1), self.fresh("common")
        self.fuel -= type_.value_count
        written = code("$[(UNIT_POS + $) % CUBE_DIM] = $;\n", name, self.below(4), self.expression(type_, 2))
        with self.nested(variables=[*self.scope.variables, Variable(name, types.Array(type_, 9), False)]):
            other, read = self.expression(type_, 1), code("$[$]", name, self.index(9))
        self.declare(type_, False), self.declare(type_, False)
        names = [each.text for each in self.scope.variables[-2:]]
        template = "shared $: [$; 9];\n$sync_cube();\nlet $ = $;\nlet $ = $;\nsync_cube();\n"
        return code(template, name, type_, written, names[0], other, names[1], read)

    def _shared_atomics(self) -> Code | None:
        """All units make one kind of update, so their order does not matter."""
        if not (self.scope.uniform and self.has_barriers):
            return None
        scalar, name = self.pick([U32, types.I32, types.F32]), self.fresh("totals")
        operation = self.pick(["add", "sub", "min", "max"] + ["and", "or", "xor"] * scalar.is_integer)
        is_sum = scalar.is_float and operation in ("add", "sub")
        start = "0.5" if is_sum else values.literal(scalar, values.draw(self.random, scalar))
        update = self.index(2), operation, self.small(scalar, 1)[0] if is_sum else self.expression(scalar, 2)
        read = self.index(2)
        template = (
            f"shared {name}: [Atomic<{scalar}>; 2];\n{name}[UNIT_POS].store({start});\nsync_cube();\n"
            f"{name}[$].fetch_$($);\nsync_cube();\nlet $ = {name}[$].load();\nsync_cube();\n"
        )
        return code(template, *update, self.declare(scalar, False), read)

    def _broadcast(self) -> Code | None:
        type_ = self.any_type(0)
        if (
            not (self.scope.uniform and self.has_barriers)
            or not scalar_or_none(type_)
            or type_.value_count * scalar_of(type_).size > 16
        ):
            return None
        value = self.expression(type_, 2)
        name = self.declare(type_, False)
        self.scope.uniform_values += (f"({name} as u32)",) * (is_integer(type_) and isinstance(type_, types.Scalar))
        return code("let $ = cube_uniform($);\n", name, value)

    def _uniform_body(self) -> Code:
        """It may end in a branch, which then rejoins just where the uniform one does."""
        with self.nested(uniform=True):
            first = len(self.scope.variables)
            body = code("$$", replaceable(self._exchange() or "", "") if self.below(2) else "", self.body(2, first))
            return code("$$", body, replaceable(self._if(), "") if self.below(2) else "")

    def _uniform_control(self) -> Code | None:
        """A branch or a loop that may hold barriers. Only a uniform test may leave it before the last of them."""
        if not self.scope.uniform:
            return None
        value, counter, label = self.pick(self.scope.uniform_values), self.fresh("n"), self.fresh("'l")
        if self.one_in(2):
            test = f"{value} & 1 == {self.below(2)}"
            if self.one_in(3):
                return code("if $ { return $; }\n", test, self.expression(U32, 1))
            otherwise = replaceable(code(" else {\n$}", self._uniform_body()), "") if self.one_in(3) else ""
            return code("if $ {\n$}$\n", test, self._uniform_body(), otherwise)
        with self.nested(uniform=True, uniform_values=(*self.scope.uniform_values, counter)):
            before, test = self.body(1), f"if {counter} == {self.below(3)} {{ {self.pick(['break', 'continue'])}; }}\n"
            middle, after = replaceable(self.pick(["", test]), ""), self.body(1)
            skip = (
                replaceable(code("if $ { continue; }\n$", self.condition(), self._trace()), "") if self.below(2) else ""
            )
        return code("$: for $ in 0..$ % 4 {\n$$$$}\n", label, counter, value, before, middle, after, skip)


_FLAT = 10
_RULES = (
    (8, Statements._let),
    (12, Statements._assignment),
    (3, Statements._trace),
    (1, Statements._constant),
    (4, Statements._call_helper),
    (2, Statements._slice),
    (2, Statements._rounded_arithmetic),
    (1, Statements._approximate_arithmetic),
    (2, Statements._update),
    (4, Statements._exit),
    (4, Statements._if),
    (2, Statements._guarded),
    (5, Statements._probed),
    (2, Statements._match),
    (9, Statements._loop),
    (5, Statements._exchange),
    (3, Statements._shared_atomics),
    (2, Statements._broadcast),
    (5, Statements._uniform_control),
)
