"""Prints WGSL that both browsers and wgpu accept.

A buffer's binding is its number in group 0, and the parameter block follows the last of them.
"""

from __future__ import annotations

import math

from cubec.compiler import abi, arithmetic, ops
from cubec.compiler.emit import text, wgsl_flow, wgsl_helpers
from cubec.compiler.emit.names import Names, plain
from cubec.compiler.emit.printer import Module, Printer
from cubec.compiler.emit.templating import render
from cubec.compiler.emit.text import Text
from cubec.compiler.emit.wgsl_names import is_reserved
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.lanes import constant_lanes, divides_exactly
from cubec.compiler.types import BOOL, F32, I32, SIGNED, U32, UNSIGNED, Line, Scalar, Type, scalar_of

_SMALLEST_NORMAL = 2.0**-126
_SIGN_BIT = 1 << 31
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SUFFIXES = {"i32": "", "u32": "u", "i64": "li", "u64": "lu"}
# By position: the builtin, the name that it gets, and its component.
_POSITIONS = {
    "unit": ("local_invocation_index", "unit", ""),
    **{f"cube_{axis}": ("workgroup_id", "cube", f".{axis}") for axis in "xyz"},
    **{f"cubes_{axis}": ("num_workgroups", "cubes", f".{axis}") for axis in "xy"},
    "plane_dim": ("subgroup_size", "plane_size", ""),
    "lane": ("subgroup_invocation_id", "lane", ""),
    "plane": ("subgroup_id", "plane", ""),
}
# WGSL's own functions, where they have the language's meaning. Every other operation is a helper named after it.
_FLOAT_BUILTINS = ("abs", "trunc", "round")
_BIT_BUILTINS = {
    "count_ones": "countOneBits",
    "leading_zeros": "countLeadingZeros",
    "trailing_zeros": "countTrailingZeros",
    "reverse_bits": "reverseBits",
}
_FAST_BUILTINS = {name: name for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "fma")}
_FAST_BUILTINS["rsqrt"] = "inverseSqrt"
_PLANE_BUILTINS = {
    "shuffle": "subgroupShuffle",
    "ballot": "subgroupBallot",
    "plane_sum": "subgroupAdd",
    "plane_prod": "subgroupMul",
    "plane_inclusive_sum": "subgroupInclusiveAdd",
    "plane_exclusive_sum": "subgroupExclusiveAdd",
}


def emit(module: Module) -> tuple[str, abi.Description]:
    printer = _WgslPrinter(module)
    body, entry = printer.print_body(), f"{plain(module.name)}_kernel"
    numbering = printer.numbering()
    helpers = wgsl_helpers.definitions(printer.helpers)
    scratch = 16 * sum(each.startswith("var<workgroup>") for each in helpers)
    description = abi.Description(entry, tuple(printer.signature), module.units, False, 0, helper_shared_bytes=scratch)
    buffers = sorted(
        (each for each in module.parameters if isinstance(each, ir.Memory)), key=lambda memory: memory.binding
    )
    # A layout made by "auto" leaves out whatever the entry point does not name.
    accessed = ir.memories(module.body)
    unused = [printer.memory_names[memory] for memory in buffers if memory not in accessed]
    unused += ["params"] * bool(description.fields and not ir.inputs_of(module.body))
    source = render(
        "wgsl/kernel.j2",
        module=module,
        entry=entry,
        uses_planes=printer.uses_planes,
        fields=[(field.name, abi.passed_as(field.type)) for field in description.fields],
        buffers=[printer.described(memory) for memory in buffers],
        fixed=[printer.described(memory) for memory in printer.fixed_memories],
        exchanges=[(name, printer.described(memory)) for memory, name in printer.exchanges.items()],
        exchange_locals=[printer.names.fresh(name) for name in ("index", "expected", "wanted", "result")],
        builtins=printer.builtins,
        helpers=helpers,
        unused=unused,
        numbering=numbering,
        body=body,
    )
    return source, description


def _type(type_: Type) -> str:
    return f"vec{type_.lanes}<{type_.element}>" if isinstance(type_, Line) else str(type_)


def _call(function: str, *arguments: Text) -> Text:
    """Between the commas of a call, `a < b, c > d` would be read as a template list."""
    opens = [each.level <= text.COMPARISON and " < " in each.code for each in arguments[:-1]] + [False]
    return text.call(function, *(each.at(text.ATOM if opens[at] else text.LOOSE) for at, each in enumerate(arguments)))


def _is_plain(number: float) -> bool:
    return number == 0 or _SMALLEST_NORMAL <= abs(number) < math.inf


def _test_of_bits(limit: float, is_upper: bool, is_strict: bool) -> tuple[str, int]:
    """The helper that compares with a finite limit in two steps, and the bits of the last float that passes."""
    magnitude = arithmetic.to_bits(F32, abs(limit))
    # Floats in their order, with both zeros at 0.
    last = (-magnitude if limit < 0 else magnitude) + is_strict * (-1 if is_upper else 1)
    if is_upper:
        return ("is_at_most_f32", last) if last >= 0 else ("is_outward_of_f32", _SIGN_BIT - last)
    return ("is_at_least_f32", _SIGN_BIT - last) if last <= 0 else ("is_outward_of_f32", last)


def _is_atomic(memory: ir.Memory) -> bool:
    """WGSL has no read-only atomics, and what nothing writes needs none."""
    return memory.atomic and memory.writable


class _WgslPrinter(Printer):
    def __init__(self, module: Module) -> None:
        super().__init__(module, Names(is_reserved))
        self.helpers: dict[str, None] = {}
        # By builtin: its parameter's name and type.
        self.builtins: dict[str, tuple[str, str]] = {}
        self.exchanges: dict[ir.Memory, str] = {}
        self.uses_planes = False
        self.storage_barriers = wgsl_flow.storage_barriers(module.body)
        # Browsers refuse a `loop` that nothing leaves.
        self.forever = "while true" if wgsl_flow.has_endless_loop(module.body) else "loop"

    def helper(self, name: str, *arguments: Text) -> Text:
        self.helpers[name] = None
        return _call(name, *arguments)

    def described(self, memory: ir.Memory) -> dict[str, object]:
        scalar = scalar_of(memory.element)
        cell = f"atomic<{scalar}>" if _is_atomic(memory) else _type(memory.element)
        data = [str(self.finite(scalar, value)) for value in memory.data]
        return vars(memory) | {"name": self.memory_names[memory], "type": cell, "data": data}

    def finite(self, scalar: Scalar, value: float) -> Text:
        if scalar is BOOL:
            return Text("true" if value else "false")
        if scalar.is_float:
            # The shortest digits of the largest float lie above it, which WGSL calls an overflow.
            return text.number(repr(value) if abs(value) == F32.largest_finite else text.float_digits(scalar, value))
        suffix = _SUFFIXES[scalar.name]
        if scalar.is_signed and value == scalar.lowest:
            return Text(f"{scalar}({value})" if scalar is I32 else f"{scalar}({value + 1} - 1)")
        return text.number(f"{value if scalar.is_signed else text.integer_digits(int(value))}{suffix}")

    def literal(self, constant: ir.Constant) -> Text:
        scalar, value = scalar_of(constant.type), constant.value
        # A constant expression cannot be infinite or NaN, and may lose a subnormal or the sign of a zero.
        is_special = scalar.is_float and not _SMALLEST_NORMAL <= abs(value) < math.inf
        if is_special and (bits := arithmetic.to_bits(scalar, value)):
            return self.helper("bits_to_f32", Text(f"0x{bits:x}u"))
        return self.finite(scalar, value)

    def input(self, value: ir.Input) -> Text:
        field = Text(f"params.{self.input_names[value.source]}")
        return _call("bool", field) if value.type is BOOL else field

    def declaration(self, name: str, type_: Type, value: Text, mutable: bool) -> str:
        return f"{'var' if mutable else 'let'} {name} = {value}"

    def array_declaration(self, name: str, memory: ir.Memory) -> str:
        return f"var {name}: array<{_type(memory.element)}, {memory.length}>"

    def header(self, keyword: str, condition: Text | None) -> str:
        return f"{keyword} {condition}" if condition else self.forever

    def safe_step(self, loop: ir.For, counter: Text, end: Text, step: Text) -> Text:
        return self.helper(f"step_towards_{loop.counter.type}", counter, step, end)

    def repeated(self, statement: ir.Statement) -> tuple[ir.Value, ...]:
        if isinstance(statement, ir.Load):
            return (statement.guard,)
        # Arithmetic on constant vectors is a compile error if it overflows. Behind a `let`, it happens at run time.
        is_arithmetic = isinstance(statement, ir.Operation) and statement.operation not in ("line", "splat")
        return statement.inputs if is_arithmetic and all(map(constant_lanes, statement.inputs)) else ()

    def position(self, which: str) -> Text:
        builtin, wanted, component = _POSITIONS[which]
        self.uses_planes |= builtin.startswith("subgroup")
        if builtin not in self.builtins:
            self.builtins[builtin] = self.names.fresh(wanted), "vec3<u32>" if component else "u32"
        return Text(self.builtins[builtin][0] + component)

    def numbering(self) -> str | None:
        """Where planes are used, the statement that numbers the units by them. A driver may form them in any way."""
        if not (self.uses_planes and "local_invocation_index" in self.builtins):
            return None
        (unit, _), target, units = self.builtins.pop("local_invocation_index"), self.module.target, self.module.units
        plane, lane = self.position("plane"), self.position("lane")
        is_fixed = target.min_plane_dim == target.max_plane_dim
        width = self.finite(U32, target.max_plane_dim) if is_fixed else self.position("plane_dim")
        # Otherwise all planes are full, or there is only one.
        if units % target.max_plane_dim and units > target.min_plane_dim and units & units - 1:
            plane = self.helper("plane_position_u32", plane, lane, width, self.finite(U32, units))
        return f"let {unit} = {text.binary(text.binary(plane, '*', width), '+', lane)};"

    def as_u32(self, value: ir.Value, code: Text) -> Text:
        if isinstance(value, ir.Constant):
            return Text(f"{value.value & U32.highest}u")
        return self.conversion(scalar_of(value.type), U32, code)

    def element(self, access: ir.Access, index: Text, guard: Text | None = None) -> str:
        memory, index = access.memory, self.as_u32(access.index, index)
        if isinstance(access.index, ir.Constant) and memory.space != "buffer":
            # Only an unchecked access can be out of range here, but WGSL would refuse it even if it never ran.
            index = Text(f"{access.index.value % memory.length}u")
        return f"{self.memory_names[memory]}[{_call('select', Text('0u'), index, guard) if guard else index}]"

    def zero(self, type_: Type) -> Text:
        return Text(f"{_type(type_)}()") if isinstance(type_, Line) else self.finite(scalar_of(type_), 0)

    def expression(self, value: ir.Operation | ir.Position | ir.Load, operands: list[Text]) -> Text:
        if isinstance(value, ir.Position):
            return self.position(value.which)
        if isinstance(value, ir.Operation):
            return self.operation(value, operands)
        # WGSL has no conditional expression, so a load that is refused reads the first cell, which always exists.
        guard = None if value.guard is ir.TRUE else operands[0]
        place = self.element(value, operands[1], guard)
        loaded = Text(f"atomicLoad(&{place})" if _is_atomic(value.memory) else place)
        return _call("select", self.zero(value.type), loaded, guard) if guard else loaded

    def operation(self, operation: ir.Operation, operands: list[Text]) -> Text:
        name, source, result = operation.operation, scalar_of(operation.operands[0].type), scalar_of(operation.type)
        if name == "select":
            return _call("select", *reversed(operands))
        if name in ("line", "splat"):
            return _call(_type(operation.type), *operands)
        if name == "lane":
            assert isinstance(operation.operands[1], ir.Constant)
            return Text(f"{operands[0].at(text.ATOM)}.{'xyzw'[operation.operands[1].value]}")
        if name == "bitcast":
            return _call(f"bitcast<{result}>", *operands)
        if name == "cast":
            return self.conversion(source, result, operands[0])
        if name.startswith(("encode_", "decode_")):
            verb, format_, *pair = name.split("_")
            return self.helper("_".join([verb, *pair, format_]), *operands)
        if source.is_float:
            return self.float_operation(operation, operands)
        return self.integer_operation(operation, source, operands)

    def float_operation(self, operation: ir.Operation, operands: list[Text]) -> Text:
        name, is_fast = operation.operation, operation.fast_math
        is_plain_division = name == "div" and (is_fast or divides_exactly(operation.operands[1]))
        if name in ("add", "sub", "mul", "neg") or is_plain_division:
            return self.operator(operation, operands)
        if name in _FLOAT_BUILTINS or (is_fast and name in _FAST_BUILTINS):
            return _call(_FAST_BUILTINS.get(name, name), *operands)
        if name in _COMPARISONS:
            return self.float_comparison(operation, operands)
        name = "fast_tanh" if is_fast and name == "tanh" else name
        width = f"_vec{operation.type.lanes}" if isinstance(operation.type, Line) else ""
        return self.helper(f"{name}{width}_f32", *operands)

    def float_comparison(self, comparison: ir.Operation, operands: list[Text]) -> Text:
        name, (left, right) = comparison.operation, comparison.operands
        constants = [each.value for each in (left, right) if isinstance(each, ir.Constant)]
        # Even `#[fast_math]` keeps a test that can only be meant to find a special value.
        if comparison.fast_math and left is not right and all(map(_is_plain, constants)):
            return self.operator(comparison, operands)
        if name in ("eq", "ne") or len(constants) != 1 or not math.isfinite(constants[0]):
            return self.helper(f"{name}_f32", *operands)
        x = operands[isinstance(left, ir.Constant)]
        test, limit = _test_of_bits(constants[0], (name[0] == "l") == isinstance(right, ir.Constant), name[1] == "t")
        return self.helper(test, x, Text(f"0x{limit:x}u"))

    def integer_operation(self, operation: ir.Operation, source: Scalar, operands: list[Text]) -> Text:
        name = operation.operation
        if name in ("shl", "shr"):
            operands = [operands[0], self.as_u32(operation.operands[1], operands[1])]
        if name == "neg" and not source.is_signed:
            return text.binary(self.zero(source), "-", operands[0])
        if name in ops.OPERATORS and not (name == "rem" and source.is_signed):
            return self.operator(operation, operands)
        if name in ("min", "max") or (name in _BIT_BUILTINS and source.bits == 32):
            return _call(_BIT_BUILTINS.get(name, name), *operands)
        return self.helper(f"{name}_{source}", *operands)

    def conversion(self, source: Scalar, result: Scalar, operand: Text) -> Text:
        if source is result:
            return operand
        if source.is_float and result.is_integer:
            return self.helper(f"{source}_to_{result}", operand)
        if source.is_integer and result.is_integer and source.bits != result.bits and source.kind != result.kind:
            # One change at a time, so that it is the source's sign that decides how it is extended.
            operand = _call(str((SIGNED if source.is_signed else UNSIGNED)[result.bits]), operand)
        return _call(str(result), operand)

    def effect(self, statement: ir.Store | ir.Atomic | ir.Collective, operands: list[Text]) -> None:
        if isinstance(statement, ir.Collective):
            return self.collective(statement, operands)
        guard, index, *values = operands
        place, is_guarded = self.element(statement, index), statement.guard is not ir.TRUE
        if isinstance(statement, ir.Store) and not _is_atomic(statement.memory):
            action = self.assignment(place, values[0])
        elif isinstance(statement, ir.Store) or statement.operation == "store":
            action = f"atomicStore(&{place}, {values[0]});"
        else:
            code = self.atomic(statement, index, values)
            if not self.is_used(statement):
                action = f"{'_ = ' * (statement.operation == 'load')}{code};"
            elif not is_guarded:
                return self.define(statement, code)
            else:
                self.define(statement, self.zero(statement.type), mutable=True)
                action = f"{self.named[statement]} = {code};"
        self.line(f"if {guard} {{ {action} }}" if is_guarded else action)

    def atomic(self, atomic: ir.Atomic, index: Text, operands: list[Text]) -> Text:
        memory, place = atomic.memory, self.element(atomic, index)
        if not _is_atomic(memory):
            return Text(place)
        if atomic.operation == "compare_exchange":
            # One for each memory, since only some implementations can pass a pointer to a buffer.
            name = self.exchanges.setdefault(memory, f"compare_exchange_{self.memory_names[memory]}_{atomic.type}")
            return _call(name, self.as_u32(atomic.index, index), *operands)
        verb = "exchange" if atomic.operation == "swap" else atomic.operation.removeprefix("fetch_")
        return _call(f"atomic{verb.title()}", Text(f"&{place}"), *operands)

    def collective(self, collective: ir.Collective, operands: list[Text]) -> None:
        name = collective.operation
        self.uses_planes |= not ir.is_barrier(collective)
        if collective in self.storage_barriers:
            self.line("storageBarrier();")
        if name == "sync_cube":
            return self.line("workgroupBarrier();")
        if name == "cube_uniform":
            code = self.helper("cube_uniform_u32", self.position("unit"), *operands)
        else:
            if isinstance(collective.operands[0], ir.Constant):
                operands = [_call(_type(collective.operands[0].type), operands[0]), *operands[1:]]
            code = _call(_PLANE_BUILTINS[name], *operands)
        return self.define(collective, code) if self.is_used(collective) else self.line(f"_ = {code};")
