"""Prints CUDA C++, HIP C++ and OpenCL C."""

from __future__ import annotations

import math
import textwrap

from cubec.compiler import abi, arithmetic, ops, types
from cubec.compiler.emit import c_accesses, c_loops, c_native, c_vectors, dialects, ptx_registers, text
from cubec.compiler.emit.names import Names, plain
from cubec.compiler.emit.printer import INDENT, Module, Printer
from cubec.compiler.emit.templating import render, render_macro
from cubec.compiler.emit.text import Text
from cubec.compiler.ir import nodes as ir


def emit(module: Module) -> tuple[str, abi.Description]:
    printer = _CPrinter(module)
    body = printer.print_body()
    offsets, size = abi.shared_offsets(printer.fixed_memories, least_cell=1)
    shared = [printer.described(memory) | {"offset": offset} for memory, offset in offsets.items()]
    dynamic = size if size > printer.dialect.static_shared_bytes else 0
    entry = f"{plain(module.name)}_kernel"
    tables = [printer.described(memory) for memory in printer.fixed_memories if memory.space == "constant"]
    descriptors = tuple(printer.descriptors.values())
    parameters = [f"const __grid_constant__ TensorDescriptor {each.name}" for each in descriptors]
    parameters += [printer.parameter(*pair) for pair in zip(module.parameters, printer.signature, strict=True)]
    source = render(
        f"{module.target.name}/kernel.j2",
        module=module,
        entry=entry,
        descriptors=descriptors,
        parameters=parameters,
        helpers=printer.helpers.values(),
        tables=tables,
        shared=shared,
        dynamic_shared_bytes=dynamic,
        uses_doubles=printer.uses_doubles,
        uses_wide_atomics=printer.uses_wide_atomics,
        vector_bytes=min(printer.vector_bytes, module.target.vector_bytes),
        body=body,
    )
    signature, has_pointers = tuple(printer.signature), module.target.has_pointers
    scratch = 16 * (printer.uniform_slot in printer.fixed_memories)
    return source, abi.Description(
        entry, signature, module.units, has_pointers, dynamic, descriptors=descriptors, helper_shared_bytes=scratch
    )


class _CPrinter(Printer):
    def __init__(self, module: Module) -> None:
        self.dialect = dialects.DIALECTS[module.target.name]
        super().__init__(module, Names(dialects.is_reserved))
        self.uses_doubles, self.uses_wide_atomics, self.vector_bytes = False, False, 16
        self.has_ptx = "ptx" in module.target.native_languages
        self.helpers: dict[str, str] = {}
        # With `restrict`, a compiler may keep a value in a register across a barrier or an atomic.
        self.communicates = any(
            isinstance(each, ir.Collective | ir.Atomic | ir.Native) for each in ir.walk(module.body)
        )
        self.uniform_slot = ir.Memory("uniform slot", "shared", types.U32, 1)
        self.descriptors: dict[object, abi.Descriptor] = {}
        self.registers: dict[ir.Memory, list[str]] = {each: [] for each in c_native.register_arrays(module.body)}
        self.in_ptx = {each for each in self.registers if each.in_ptx}
        # They come first, since NVRTC may copy or move any other part of the kernel.
        for memory in (each for each in self.registers if each.in_ptx):
            declaration, self.registers[memory] = ptx_registers.declared(self.names.fresh(memory.name), memory.length)
            self.line(declaration)
        self.roundings = ptx_registers.roundings(module.body) if self.in_ptx else {}

    def helper(self, macro: str, name: str, *arguments: object) -> str:
        """Defines the function `name` by a macro, after any that it calls, and returns the name."""
        if name not in self.helpers:
            template = "c/lines.j2" if macro.startswith("line_") else "c/helpers.j2"
            code = render_macro(template, macro, name, *arguments, c=self, dialect=self.dialect, types=types)
            self.helpers[name] = code.strip()
        return name

    def type(self, type_: types.Type) -> str:
        self.uses_doubles |= types.scalar_of(type_) is types.F64
        if isinstance(type_, types.Line):
            self.vector_bytes = max(self.vector_bytes, types.size_of(type_))
            return f"{self.dialect.vector_stems[types.scalar_of(type_).name]}{type_.lanes}"
        return self.dialect.types[types.scalar_of(type_).name]

    def described(self, memory: ir.Memory) -> dict[str, object]:
        scalar = types.scalar_of(memory.element)
        data = [str(self.literal(ir.constant(scalar, value))) for value in memory.data]
        name, alignment = self.memory_names[memory], abi.alignment(memory)
        return vars(memory) | {"name": name, "type": self.type(memory.element), "data": data, "alignment": alignment}

    def parameter(self, parameter: ir.Input | ir.Memory, described: abi.Binding | abi.Field) -> str:
        if isinstance(parameter, ir.Input):
            return f"{self.type(abi.passed_as(types.scalar_of(parameter.type)))} {described.name}"
        # `restrict` also allows non-coherent loads, which may be moved above the wait for the kernel ahead.
        restrict = self.dialect.restrict * (not (self.module.overlaps or (parameter.writable and self.communicates)))
        pointer = f"{self.dialect.spaces['buffer']}{'const ' * (not parameter.writable)}{self.type(parameter.element)}*"
        return f"{pointer} {restrict}{described.name}"

    def line(self, code: str) -> None:
        if self.source_line and code != "}":
            # PTX has no way to write a quotation mark in a file's name.
            file = self.source_line.source.name.replace('"', "'")
            super().line(f"#line {self.source_line.line} {c_native.quoted(file)}")
        super().line(code)

    def literal(self, constant: ir.Constant) -> Text:
        scalar, value = types.scalar_of(constant.type), constant.value
        if scalar is types.BOOL:
            return Text("true" if value else "false")
        if scalar.is_float and math.isfinite(value):
            self.type(scalar)
            return text.number(text.float_digits(scalar, value) + "f" * (scalar is types.F32))
        long_suffix = self.dialect.long_suffix * (scalar.bits == 64)
        if scalar.is_float:
            return self.bitcast(scalar, Text(f"0x{arithmetic.to_bits(scalar, value):x}u{long_suffix}"))
        if scalar.is_signed and value == scalar.lowest:
            return Text(f"({value + 1}{long_suffix} - 1)")
        return text.number(
            f"{value}{long_suffix}" if scalar.is_signed else f"{text.integer_digits(value)}u{long_suffix}"
        )

    def input(self, value: ir.Input) -> Text:
        name = Text(self.input_names[value.source])
        return self.cast(types.BOOL, name) if value.type is types.BOOL else name

    def declaration(self, name: str, type_: types.Type, value: Text, mutable: bool) -> str:
        return f"{'const ' * (not mutable)}{self.type(type_)} {name} = {value}"

    def array_declaration(self, name: str, memory: ir.Memory) -> str:
        if memory not in self.registers:
            return f"{self.type(memory.element)} {name}[{memory.length}]"
        self.registers[memory] = names = [self.names.fresh(f"{name}_{at}") for at in range(memory.length)]
        rows = textwrap.wrap(", ".join(names), 100)
        return f"{self.type(memory.element)} " + f"\n{INDENT * (self.depth + 1)}".join(rows)

    def safe_step(self, loop: ir.For, counter: Text, end: Text, step: Text) -> Text:
        scalar = types.scalar_of(loop.counter.type)
        return text.call(self.helper("step_towards", f"step_towards_{scalar}", scalar), counter, step, end)

    def before_loop(self, loop: ir.For | ir.Loop) -> None:
        if self.dialect.limits_unrolling and c_loops.stays_rolled(loop):
            self.line("#pragma unroll 1")

    def repeated(self, statement: ir.Statement) -> tuple[ir.Value, ...]:
        is_splat = isinstance(statement, ir.Operation) and statement.operation == "splat"
        return statement.inputs if is_splat and not self.dialect.splats else ()

    def cast(self, type_: types.Type, operand: Text) -> Text:
        if isinstance(type_, types.Line):
            return text.call(f"convert_{self.type(type_)}", operand)
        return Text(f"({self.type(type_)}){operand.at(text.UNARY)}", text.UNARY)

    def bitcast(self, type_: types.Type, operand: Text | str) -> Text:
        spelled = self.type(type_)
        if isinstance(type_, types.Line):
            return text.call(f"as_{spelled}", operand)
        return self.spelled(self.dialect.spellings[f"bitcast {type_}"], [Text(str(operand))])

    def spelled(self, spelling: str, operands: list[Text]) -> Text:
        # An operand after a cast needs to bind tightly.
        codes = [each.at(text.UNARY) if f"){{{at}}}" in spelling else each.code for at, each in enumerate(operands)]
        return Text(spelling.format(*codes), text.UNARY if spelling[0] == "(" else text.ATOM)

    def vector(self, type_: types.Type, lanes: list[Text]) -> Text:
        lanes = lanes[:1] if self.dialect.splats and len(set(lanes)) == 1 else lanes
        lanes = lanes if len(lanes) > 1 or self.dialect.splats else lanes * types.lanes_of(type_)
        code = self.dialect.vector_literal.format(type=self.type(type_), lanes=", ".join(map(str, lanes)))
        return Text(code, text.UNARY if code[0] == "(" else text.ATOM)

    def zero(self, type_: types.Type) -> Text:
        zero = self.literal(ir.constant(types.scalar_of(type_), types.zero_of(types.scalar_of(type_))))
        return self.vector(type_, [zero]) if isinstance(type_, types.Line) else zero

    def element(self, access: ir.Access, index: Text) -> str:
        memory = access.memory
        if memory in self.registers and isinstance(access.index, ir.Constant):
            return self.registers[memory][int(access.index.value)]
        if memory.base is None:
            return f"{self.memory_names[memory]}[{index}]"
        space, cell = self.dialect.spaces[memory.space] + "const " * (not memory.writable), self.type(memory.element)
        if not memory.loose:
            return f"(({space}{cell}*){self.memory_names[memory.base]})[{index}]"
        scalar, start = types.scalar_of(memory.element), self.memory_names[memory.base]
        start = start if memory.base.element is scalar else f"(({space}{self.type(scalar)}*){start})"
        return f"*({space}{c_accesses.loose_type(self, memory.element)}*)&{start}[{index}]"

    def native(self, statement: ir.Native | ir.Address | ir.Descriptor | ir.Prefetch, operands: list[Text]) -> None:
        if isinstance(statement, ir.Native):
            for at, value in enumerate(statement.inputs):
                # The user's code may name an operand many times, and after it has changed what the operand reads.
                is_computed = isinstance(value, ir.Operation | ir.Load) and not operands[at].code.isidentifier()
                is_computed |= isinstance(value, ir.Load) and value.memory in self.registers
                if statement.language == "native" and is_computed:
                    self.define(value, operands[at])
                    operands[at] = self.named[value]
            for line in c_native.lines(statement, operands, self.memory_names, self.registers):
                self.line(line)
        elif isinstance(statement, ir.Prefetch):
            size, fetch = statement.element.size, self.helper("prefetch", "prefetch_u8")
            self.line(f"{text.call(fetch, self.memory_names[statement.memory], operands[0], str(size))};")
        elif isinstance(statement, ir.Descriptor):
            key = statement.buffer, statement.box, statement.swizzle, statement.transposed
            if key not in self.descriptors:
                self.descriptors[key] = abi.Descriptor(self.names.fresh(f"{statement.tensor}_map"), *key)
            self.named[statement] = self.cast(types.U64, Text(f"&{self.descriptors[key].name}", text.UNARY))
        elif statement.memory.space == "local":
            self.named[statement] = operands[0]
        else:
            start = Text(self.memory_names[statement.memory])
            start = text.call("__cvta_generic_to_shared", start) if statement.memory.space == "shared" else start
            address, size = self.cast(statement.type, start), types.size_of(statement.element)
            if isinstance(statement.index, ir.Constant):
                offset = statement.index.value * size
                self.named[statement] = text.binary(address, "+", Text(f"{offset}u")) if offset else address
                return
            index = operands[0] if statement.index.type is statement.type else self.cast(statement.type, operands[0])
            self.define(statement, text.binary(address, "+", text.binary(index, "*", Text(f"{size}u"))))

    def _register(self, access: ir.Load | ir.Store) -> str:
        assert access.guard is ir.TRUE and isinstance(access.index, ir.Constant)
        return self.registers[access.memory][int(access.index.value)]

    def read_registers(self, loads: list[ir.Load]) -> None:
        """A pair that is only rounded is rounded where it lies, which spares NVRTC two statements."""
        registers: dict[ir.Value, str] = {each: self._register(each) for each in loads}
        for load in loads:
            value: ir.Value = load
            if (pair := self.roundings.get(load)) and all(x in registers and self._uses[x] == 1 for x in pair.operands):
                value = pair
            if value not in self.named:
                name = self.named[value] = Text(self.names.fresh(value.name))
                sources = [registers[each] for each in ((load,) if value is load else value.inputs)]
                self.line(f"{self.type(value.type)} {name}; {ptx_registers.read(name.code, value, sources)}")

    def write_registers(self, stores: list[ir.Store]) -> None:
        constants = [(self._register(each), each.value) for each in stores if isinstance(each.value, ir.Constant)]
        lines = (
            ptx_registers.write_constants(constants)
            if len(constants) == len(stores)
            else [ptx_registers.write(self._register(each), self._text(each.value), each.type) for each in stores]
        )
        for line in lines:
            self.line(line)

    def expression(self, value: ir.Operation | ir.Position | ir.Load, operands: list[Text]) -> Text:
        if isinstance(value, ir.Position):
            return self.spelled(self.dialect.positions[value.which], [])
        if isinstance(value, ir.Operation):
            return self.operation(value, operands)
        if c_accesses.is_by_lanes(value):
            return c_accesses.load(self, value, self.memory_names[value.memory.base or value.memory], operands)
        loaded = Text(self.element(value, operands[1]), text.UNARY if value.memory.loose else text.ATOM)
        loaded = text.call("__ldcs", Text(f"&{loaded}")) if value.memory.transient else loaded
        # C would promote a narrow cell to a signed integer.
        loaded = loaded if value.memory.element == value.type else self.cast(value.type, loaded)
        return loaded if value.guard is ir.TRUE else text.choice(operands[0], loaded, self.zero(value.type))

    def operation(self, operation: ir.Operation, operands: list[Text]) -> Text:
        name, dialect = operation.operation, self.dialect
        source, result = types.scalar_of(operation.operands[0].type), types.scalar_of(operation.type)
        if name in ("line_any", "line_all"):
            return c_vectors.reduction(self, operation, operands[0])
        if isinstance(operation.type, types.Line) and (code := c_vectors.operation(self, operation, operands)):
            return code
        if name == "select":
            return text.choice(*operands)
        if name in ("line", "splat"):
            return self.vector(operation.type, operands)
        if name == "lane":
            (line, at), whole = operation.operands, operands[0].at(text.ATOM)
            if not isinstance(at, ir.Constant):
                lane = Text(f"{whole}[{operands[1]}]")
            else:
                lane = Text(f"{whole}.{f's{at.value:x}' if types.lanes_of(line.type) > 4 else 'xyzw'[at.value]}")
            return text.binary(lane, "!=", Text("0")) if result is types.BOOL else lane
        if name == "bitcast":
            return self.bitcast(result, operands[0])
        if name == "cast":
            return self.conversion(source, result, operands[0])
        if name.startswith(("encode_", "decode_")):
            verb, format_, *pair = name.split("_")
            macro = "encode_pair" if pair else verb
            return text.call(self.helper(macro, f"{macro}_{format_}", types.SCALARS[format_]), *operands)
        if operation.fast_math and operation.type is types.F32:
            if self.has_ptx and name in ("exp", "exp2"):
                return text.call(self.helper("fast_power", f"fast_{name}_f32", name), *operands)
            if name == "tanh":
                return text.call(self.helper("fast_tanh", "fast_tanh_f32", self.has_ptx), *operands)
            if name in dialect.fast_spellings:
                return self.spelled(dialect.fast_spellings[name], operands)
        if source.is_float and name in dialects.FLOAT_FUNCTIONS:
            if workaround := dialect.workarounds.get(f"{name} {source}") or dialect.workarounds.get(name):
                arguments = source, self.type(source), dialects.FLOAT_FUNCTIONS[name]
                return text.call(self.helper(workaround, f"{name}_{source}", *arguments), *operands)
            return text.call(dialects.FLOAT_FUNCTIONS[name] + dialect.float_suffix * (source is types.F32), *operands)
        if source.is_signed and name in dialects.WRAPPING and not operation.exact:
            symbol = ops.OPERATORS[name].summary
            return text.call(self.helper("wrapping", f"{name}_{source}", source, symbol, len(operands)), *operands)
        if name == "mul_hi" and source is types.U32 and self.module.target.is_cpu:
            # PoCL's own multiplies halves of words.
            return self.spelled("(uint)((ulong){0} * (ulong){1} >> 32)", operands)
        if name in ops.OPERATORS:
            return self.operator(operation, operands)
        return self.primitive(name, source, operands)

    def primitive(self, name: str, source: types.Type, operands: list[Text]) -> Text:
        """By the dialect's table, or else by the helper of that name."""
        if spelling := self.dialect.spellings.get(f"{name} {source}") or self.dialect.spellings.get(name):
            return self.spelled(spelling, operands)
        return text.call(self.helper(name, f"{name}_{source}", source), *operands)

    def conversion(self, source: types.Scalar, result: types.Scalar, operand: Text) -> Text:
        if not (source.is_float and result.is_integer):
            return self.cast(result, operand)
        if spelling := self.dialect.spellings.get(f"cast {source} {result}"):
            return self.spelled(spelling, [operand])
        return text.call(self.helper("saturating_cast", f"{source}_to_{result}", source, result), operand)

    def effect(self, statement: ir.Store | ir.Atomic | ir.Collective, operands: list[Text]) -> None:
        if isinstance(statement, ir.Collective):
            code = self.collective(statement, operands)
            return self.define(statement, code) if self.is_used(statement) else self.line(f"{code};")
        if isinstance(statement, ir.Store) and c_accesses.is_by_lanes(statement):
            start = self.memory_names[statement.memory.base or statement.memory]
            return self.line(f"{c_accesses.store(self, statement, start, operands)};")
        guard, index, *values = operands
        place = self.element(statement, index)
        is_guarded = statement.guard is not ir.TRUE
        if isinstance(statement, ir.Store):
            cell = statement.memory.element
            is_narrowed = isinstance(cell, types.Line) and cell != statement.type
            action = self.assignment(place, self.cast(cell, values[0]) if is_narrowed else values[0])
            action = f"__stcs(&{place}, {values[0]});" if statement.memory.transient else action
        else:
            code = self.atomic(statement, place, values)
            if self.is_used(statement):
                return self.define(
                    statement, text.choice(guard, code, self.zero(statement.type)) if is_guarded else code
                )
            action = f"{'(void)' * (statement.operation == 'load')}{code};"
        self.line(f"if ({guard}) {{ {action} }}" if is_guarded else action)

    def collective(self, collective: ir.Collective, operands: list[Text]) -> Text:
        if collective.operation == "cube_uniform":
            if (slot := self.uniform_slot) not in self.fixed_memories:
                self.fixed_memories.append(slot)
                self.memory_names[slot] = self.names.fresh(slot.name)
            operands = [Text(self.memory_names[slot]), *operands]
        return self.primitive(collective.operation, types.U32, operands)

    def atomic(self, atomic: ir.Atomic, place: str, operands: list[Text]) -> Text:
        is_plain = atomic.operation in ("load", "store")
        self.uses_wide_atomics |= types.size_of(atomic.type) == 8
        address = f"&{place}"
        if is_plain or atomic.type is not atomic.memory.element:
            qualifiers = "volatile " * is_plain + self.dialect.spaces[atomic.memory.space]
            address = f"({qualifiers}{self.type(atomic.type)}*){address}"
        if is_plain:
            return Text(f"*{address} = {operands[0]}", text.LOOSE) if operands else Text(f"*{address}", text.UNARY)
        workaround = self.dialect.workarounds.get(f"{atomic.operation} {atomic.type}")
        if workaround and atomic.memory.space == "buffer":
            is_used = self.is_used(atomic)
            name = f"{atomic.operation if is_used else atomic.operation.removeprefix('fetch_')}_{atomic.type}"
            return text.call(self.helper(workaround, name, is_used), Text(address), *operands)
        return self.primitive(atomic.operation, atomic.type, [Text(address), *operands])
