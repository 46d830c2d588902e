"""Follows a kernel's values through the user's functions, and finds where a difference reaches a division or its kin.

The result is only *pending* until it, or what it decides, is stored, since a guard may come later, as in
`select(i > 0, (i - 1) % n, 0)`. The library's functions are not entered: they rely on wrapping, and reject its results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cubec.compiler import limits, ops, typed, types
from cubec.compiler.check.places import root_of
from cubec.compiler.check.wrapping_values import (
    Guard,
    Origin,
    Suspect,
    Value,
    compared,
    constant,
    decided,
    either,
    grouped,
    inside,
    keeping,
    logic,
    made_of,
    one_of,
    under,
)

REMAINDERS = ("rem", "mod_floor", "rem_euclid")
BOUNDS = ("min", "max", "clamp", "saturating_add", "saturating_sub", "abs", "abs_diff")
_MISLED = {*REMAINDERS, *BOUNDS, "div", "div_ceil", "div_floor", "div_euclid", "next_multiple_of"}
_SUMS, _ORDERS = ("+", "-", "*"), ("lt", "le", "gt", "ge")
_MOST_PENDING = 32


class _TooLong(Exception):
    """The kernel is past a limit that lowering reports."""


class _State(NamedTuple):
    guards: tuple[Guard, ...]
    # The mutable ones.
    variables: dict[typed.Variable, Value]


def _scalar(type_: types.Type) -> types.Scalar | None:
    """A block stands for its first element."""
    return types.scalar_of(type_) if isinstance(type_, types.Scalar | types.Block) else None


def _is_wide_unsigned(scalar: types.Scalar | None) -> bool:
    return scalar is not None and scalar.kind == "unsigned" and scalar.bits >= 32


def _is_flag(expression: typed.Expression | None, flag: bool) -> bool:
    return isinstance(expression, typed.Constant) and expression.value is flag


class Flow:
    def __init__(self, kernel: typed.Kernel) -> None:
        self.suspects: list[Suspect] = []
        # Each result that is used, with all the guards of that use.
        self.uses: dict[tuple[Suspect, frozenset[Guard]], None] = {}
        # What is evaluated for each element of a block.
        self.on_blocks: set[typed.Expression] = set()
        self._state: _State | None = _State((), {})
        self._fixed: dict[typed.Variable, Value] = {}
        self._borrowed: set[typed.Variable] = set()
        self._arrivals: dict[typed.Label, list[tuple[_State, Value]]] = {}
        self._parts: dict[object, Value] = {}
        self._calls: list[typed.Call] = []
        self._visited = self._mapping = 0
        for own, on_host in zip(kernel.function.parameters, kernel.host_parameters, strict=True):
            self._bind(own, self._fixed.setdefault(on_host, self._argument(own.type)))
        try:
            for requirement in kernel.requirements:
                self._note_powers_of_two(requirement.condition)
            self._value(kernel.function.body)
        except _TooLong:
            self.uses.clear()

    def _argument(self, type_: types.Type) -> Value:
        scalar = _scalar(type_)
        return Value(
            Origin.ARGUMENT, {"unsigned": "size", "bool": "flag"}.get(scalar.kind if scalar else "", ""), (), scalar
        )

    def _note_powers_of_two(self, condition: typed.Expression) -> None:
        for part in typed.walk(condition):
            if isinstance(part, typed.Call) and part.function.name == "is_power_of_two":
                self._value(part.arguments[0]).is_power_of_two = True

    def _value(self, expression: typed.Expression) -> Value:
        if self._state is None:
            return Value(Origin.CONSTANT)
        self._visited += 1
        if self._visited > 2 * limits.LOWERED_OPERATIONS:
            raise _TooLong
        rule = getattr(self, f"_{expression.snake_name}", self._opaque)
        value: Value = rule(expression) or Value(Origin.CONSTANT)
        return value

    def _opaque(self, expression: typed.Expression, parts: Sequence[Value] | None = None) -> Value:
        parts = [self._value(each) for each in expression.children()] if parts is None else parts
        value = made_of(parts, Origin.DATA)
        value.origin = Origin.DATA
        if expression.type == types.UNIT or isinstance(expression, typed.AtomicAccess):
            self._use(under(value, [guard for each in parts for guard in each.zero_unless]))
        return value

    def _here(self, value: Value) -> Value:
        return decided(value, self._state.guards) if self._state else value

    def _use(self, value: Value) -> None:
        if self._state:
            self.uses.update(dict.fromkeys(decided(under(value, self._state.guards), self._state.guards).pending))

    def _assume(self, *guards: Guard) -> None:
        self._state = self._state and self._state._replace(guards=(*self._state.guards, *guards))

    def _bind(self, variable: typed.Variable, value: Value) -> None:
        if not variable.mutable:
            self._fixed[variable] = value
        elif self._state:
            self._state = self._state._replace(variables=self._state.variables | {variable: value})

    def _constant(self, expression: typed.Constant) -> Value:
        return constant(expression.value, _scalar(expression.type))

    def _local(self, expression: typed.Local) -> Value:
        assert self._state
        variable = expression.variable
        value = self._state.variables.get(variable) if variable.mutable else self._fixed.get(variable)
        return Value(Origin.DATA) if value is None or variable in self._borrowed else value

    def _builtin(self, expression: typed.Builtin) -> Value:
        name = expression.name

        def part(axis: int, type_: types.Type) -> Value:
            kind = (Origin.POSITION, "position") if "POS" in name else (Origin.EXTENT, "size")
            value = Value(*kind, (), _scalar(type_), is_power_of_two=name == "PLANE_DIM")
            return self._parts.setdefault((name, axis), value)

        if isinstance(expression.type, types.Tuple):
            return grouped(part(*each) for each in enumerate(expression.type.items))
        return part(0, expression.type)

    def _iota(self, expression: typed.Iota) -> Value:
        return Value(Origin.POSITION, "position", (), _scalar(expression.type))

    def _transpose(self, expression: typed.Transpose) -> Value:
        return self._value(expression.operand)

    def _extent(self, expression: typed.Extent) -> Value:
        base, *axis = map(self._value, expression.children())
        if base.origin is not Origin.ARGUMENT or any(each.number is None for each in axis):
            return Value(Origin.EXTENT)
        key = base, expression.measure, *(each.number for each in axis)
        return self._parts.setdefault(key, Value(Origin.EXTENT, "size", (), _scalar(expression.type)))

    def _aggregate(self, expression: typed.Aggregate | typed.MakeVariant) -> Value:
        return grouped([self._value(each) for each in expression.items])

    _make_variant = _aggregate

    def _field(self, expression: typed.Field | typed.Payload) -> Value:
        base, at = self._value(expression.base), expression.position
        if base.items is not None and at < len(base.items):
            return base.items[at]
        if base.origin is Origin.ARGUMENT and not base.terms:
            return self._parts.setdefault((base, at), self._argument(expression.type))
        return replace(keeping(made_of([base]), [base]), zero_unless=base.zero_unless)

    _payload = _field

    def _index(self, expression: typed.Index) -> Value:
        base, *indices = map(self._value, expression.children())
        if not isinstance(expression.base.type, types.Array):
            return replace(self._opaque(expression, [base, *indices]), zero_unless=inside(indices))
        at: int | None = indices[0].number
        if base.items is not None and at is not None and 0 <= at < len(base.items):
            return base.items[at]
        return replace(keeping(made_of([base, *indices]), [base]), zero_unless=base.zero_unless + inside(indices))

    def _borrow(self, expression: typed.Borrow) -> Value:
        value, root = self._value(expression.place), root_of(expression.place)
        if isinstance(root, typed.Local) and root.variable.mutable:
            # What is behind a reference can change unseen.
            self._use(value)
            if expression.type == types.Reference(expression.place.type, True):
                self._borrowed.add(root.variable)
            return Value(Origin.DATA)
        return value

    def _deref(self, expression: typed.Deref) -> Value:
        is_fixed = expression.reference.type == types.Reference(expression.type, False) or not expression.type.is_value
        value = self._value(expression.reference)
        return value if is_fixed else replace(self._opaque(expression, [value]), zero_unless=value.zero_unless)

    def _let(self, expression: typed.Let) -> None:
        self._bind(expression.variable, self._value(expression.value))

    def _assign(self, expression: typed.Assign) -> None:
        place = expression.place
        old, value = self._value(place), self._value(expression.value)
        if name := expression.operation:
            value = self._operation(expression, place.type, name, ops.OPERATORS[name].summary, [old, value])
        if not (self._state and isinstance(root := root_of(place), typed.Local) and root.variable.mutable):
            return self._use(under(made_of([old, value]), old.zero_unless))
        value = self._here(value)
        if isinstance(place, typed.Field) and place.base is root and (items := self._local(root).items):
            value = grouped((*items[: place.position], value, *items[place.position + 1 :]))
        elif place is not root:
            parts = [self._local(root), value]
            value = keeping(Value(Origin.DATA, pending=made_of([old, *parts]).pending), parts)
        self._bind(root.variable, value)

    def _apply(self, expression: typed.Apply) -> Value:
        name, operands = expression.operation, [self._value(each) for each in expression.operands]
        if name == "splat" and _scalar(expression.type):
            return operands[0]
        if name == "select":
            operands[1:] = (under(operands[2 - holds], [Guard(operands[0], holds)]) for holds in (True, False))
        elif name in ("and", "or") and _scalar(expression.type) is types.BOOL:
            operands = [under(own, [Guard(other, name == "and")]) for own, other in (operands, operands[::-1])]
        elif name == "mul":
            operands = [under(own, other.zero_unless) for own, other in (operands, operands[::-1])]
        elif name in _ORDERS:
            operands = list(map(compared, operands))
        if ops.FUNCTIONS.get(name, ops.FUNCTIONS["min"]).effect != "pure":
            return self._opaque(expression, operands)
        return self._operation(expression, expression.type, name, expression.written, operands)

    def _operation(
        self, expression: typed.Expression, type_: types.Type, name: str, written: str, operands: list[Value]
    ) -> Value:
        """`written` is empty for the checker's own arithmetic."""
        scalar, first = _scalar(type_), operands[0]
        value = replace(made_of(operands), operation=name, operands=tuple(operands), scalar=scalar)
        given = _scalar(next(expression.children()).type)
        if scalar is None or given is None:
            value.operation = ""
            return value
        is_position = scalar.name == "usize"
        if self._mapping or isinstance(type_, types.Block):
            self.on_blocks.add(expression)
        if name == "cast":
            value.zero_unless = (Guard(first, True),) if given is types.BOOL else first.zero_unless
        if name == "select":
            return keeping(value, operands[1:]) if scalar.is_integer else value
        if name == "cast" and _is_wide_unsigned(scalar) and given.is_integer and given.bits <= max(scalar.bits, 32):
            keeping(value, operands)
            if written and given.is_signed:
                value.source, value.may_wrap = expression, True
            value.is_power_of_two = first.is_power_of_two
            return value
        if written in _SUMS and name != "neg" and scalar.is_integer and scalar.bits >= 32:
            if name == "mul" and not (is_position or scalar.is_signed):
                value.origin = Origin.HASH
                return value
            value.is_power_of_two = name == "mul" and all(each.is_power_of_two for each in operands)
            keeping(value, operands)
            if name == "sub" and not scalar.is_signed and value.origin is not Origin.EXTENT:
                value.source, value.may_wrap = expression, True
            return value
        widens = name == "cast" and (scalar.is_float or (scalar is types.I64 and given is not types.U64))
        if written and _is_wide_unsigned(given) and (name in _MISLED or widens):
            self._suspect(expression, name, operands, value)
        value.is_power_of_two = name == "shl" and first.is_power_of_two
        if name in ("xor", "shl", "not", "mul", "mul_hi") and scalar.is_integer and first.origin > Origin.ARGUMENT:
            value.origin = Origin.HASH
        elif value.origin is Origin.HASH and name in (*_MISLED, "and"):
            value.origin = Origin.DATA
        elif written and scalar.kind == "unsigned" and Origin.CONSTANT < value.origin <= Origin.ARGUMENT:
            # It may be anything, whatever its operands are in an example.
            value.operation = "size"
        return value

    def _suspect(self, expression: typed.Expression, name: str, operands: Sequence[Value], result: Value) -> None:
        for at, operand in enumerate(operands):
            is_dividend = name in REMAINDERS and at == 0
            if self._state and operand.may_wrap and not (is_dividend and operands[1].is_power_of_two):
                divisor = operands[1] if is_dividend else None
                suspect = Suspect(expression, name, at, operand, divisor, self._state.guards, tuple(self._calls))
                self.suspects.append(suspect)
                result.pending |= {(suspect, frozenset(suspect.guards))}
        if len(result.pending) > _MOST_PENDING:
            self._use(result)
            result.pending = frozenset()

    def _call(self, call: typed.Call) -> Value:
        function, arguments = call.function, [self._value(each) for each in call.arguments]
        if function.span.in_library or any(outer.function is function for outer in self._calls):
            result = self._opaque(call, arguments)
            result.is_power_of_two = function.name == "next_power_of_two"
            if function.name in _MISLED and arguments and _is_wide_unsigned(_scalar(call.arguments[0].type)):
                self.on_blocks.update([call] * bool(self._mapping))
                self._suspect(call, function.name, arguments, result)
            elif function.name in ("shape", "extent", "len", "lines", "elements") and arguments:
                key = arguments[0], function.name, *(each.number for each in arguments[1:])
                return self._parts.setdefault(key, replace(self._argument(call.type), origin=Origin.ARGUMENT))
            return result
        if len(self._calls) >= limits.CALL_DEPTH:
            raise _TooLong
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            self._bind(parameter, argument)
        self._calls.append(call)
        result = self._value(function.body)
        self._calls.pop()
        return result

    def _each(self, expression: typed.Each) -> Value:
        self._fixed.update(zip(expression.parameters, [self._value(each) for each in expression.operands], strict=True))
        self._mapping += 1
        result = self._value(expression.body)
        self._mapping -= 1
        return result

    def _departures(self) -> int:
        return sum(map(len, self._arrivals.values()))

    def _join(self, before: _State, departures: int, arrivals: Sequence[tuple[_State | None, Value]]) -> Value:
        """Where paths meet. `departures` is the count from before they parted."""
        paths = [(state, state.guards[len(before.guards) :], value) for state, value in arrivals if state]
        if len(paths) < 2:
            self._state = paths[0][0] if paths else None
            return under(paths[0][2], paths[0][1]) if paths else Value(Origin.CONSTANT)

        def merged(values: list[Value]) -> Value:
            if all(each is values[0] for each in values):
                return values[0]
            return one_of([under(value, own) for value, (_, own, _) in zip(values, paths, strict=True)])

        variables = {each: merged([state.variables[each] for state, *_ in paths]) for each in before.variables}
        self._state = _State(before.guards, variables)
        if self._departures() > departures:
            # Some units have gone elsewhere.
            guard = either(own for _, own, _ in paths)
            guard.condition.pending = made_of(each.condition for _, own, _ in paths for each in own).pending
            self._assume(guard)
        return merged([value for *_, value in paths])

    def _block(self, block: typed.Block) -> Value:
        before, departures = self._state, self._departures()
        assert before
        if block.label:
            self._arrivals[block.label] = []
        for statement in block.statements:
            self._value(statement)
        result = self._value(block.result) if block.result else Value(Origin.CONSTANT)
        if not block.label:
            return result
        return self._join(before, departures, [*self._arrivals.pop(block.label), (self._state, result)])

    def _leave(self, expression: typed.Leave) -> None:
        value = self._value(expression.value) if expression.value else Value(Origin.CONSTANT)
        if self._state:
            self._arrivals[expression.label].append((self._state, self._here(value)))
        self._state = None

    def _if(self, expression: typed.If) -> Value:
        condition = tested = self._value(expression.condition)
        if not (before := self._state):
            return condition
        # In `a && b` and `a || b`, the first matters only for one outcome of the second.
        is_and, is_or = _is_flag(expression.otherwise, False), _is_flag(expression.then, True)
        if condition.pending and (is_and or is_or):
            condition = replace(condition, pending=frozenset())
        departures, arrivals = self._departures(), []
        for holds, branch in (True, expression.then), (False, expression.otherwise):
            self._state = before._replace(guards=(*before.guards, Guard(condition, holds)))
            value = self._value(branch) if branch else Value(Origin.CONSTANT)
            arrivals.append((self._state, self._here(value)))
        result = self._join(before, departures, arrivals)
        if condition is not tested:
            first = under(tested, [Guard(arrivals[not is_and][1], is_and)])
            result = replace(result, pending=result.pending | first.pending)
        if all(state for state, _ in arrivals) and (scalar := _scalar(expression.type)):
            operands = condition, *(value for _, value in arrivals)
            return replace(result, operation="select", operands=operands, scalar=scalar, number=None)
        return result

    def _rounds(self, body: typed.Expression, guards: Sequence[Guard]) -> None:
        """The variables that a loop changes may hold, in any round and after it, whatever they are given."""
        if not (before := self._state):
            return
        changed: dict[typed.Variable, Value] = {}
        for part in typed.walk(body):
            root = root_of(part.place) if isinstance(part, typed.Assign | typed.Borrow) else None
            if isinstance(root, typed.Local) and root.variable in before.variables.keys() - changed.keys():
                old = before.variables[root.variable]
                changed[root.variable] = Value(Origin.DATA, terms=[old], may_wrap=True, pending=old.pending)
        self._state = _State((*before.guards, *guards), before.variables | changed)
        departures = self._departures()
        self._value(body)
        for variable, value in changed.items() if self._state else ():
            assert self._state
            latest = self._state.variables[variable]
            # A `while` tests a quotient before the next round uses it, as on the way up a heap.
            self._use(latest if guards else compared(latest))
            value.terms.append(latest)
        self._state = _State(before.guards, before.variables | changed)
        if self._departures() > departures:
            self._assume(Guard(Value(Origin.DATA), True))

    def _loop(self, loop: typed.Loop) -> None:
        self._rounds(loop.body, ())
        self._state = None

    def _for(self, loop: typed.For) -> None:
        start, end, step = bounds = [self._value(each) for each in (loop.start, loop.end, loop.step)]
        self._use(made_of(bounds))
        scalar = _scalar(loop.variable.type)
        last = Value(end.origin, "sub", (end, constant(int(not loop.inclusive), scalar)), scalar)
        own = {each.label for each in typed.walk(loop.body) if isinstance(each, typed.Block)}
        # A loop that can be left may never get to its last round.
        is_whole = all(each.label in own for each in typed.walk(loop.body) if isinstance(each, typed.Leave))
        origin = max(Origin.POSITION, min(start.origin, Origin.DATA))
        self._fixed[loop.variable] = Value(origin, "counter", (start, last if is_whole else start, step), scalar)
        self._rounds(loop.body, [Guard(logic("le" if loop.inclusive else "lt", start, end), True)])
