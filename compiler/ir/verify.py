"""Checks the IR's invariants. The tests run it after every pass."""

from cubec.compiler import ops, types
from cubec.compiler.ir import nodes as ir


def verify(block: ir.Block) -> None:
    _block(block, set())


def _block(block: ir.Block, visible: set[object]) -> None:
    added: list[object] = []
    for position, statement in enumerate(block):
        for value in statement.inputs:
            assert isinstance(value, ir.Constant | ir.Input) or value in visible, f"{vars(value)} is out of scope"
        _statement(statement, visible)
        assert not isinstance(statement, ir.Leave | ir.Jump) or position == len(block) - 1, "unreachable statements"
        own = [
            getattr(statement, name) for name in ("counter", "label") if hasattr(statement, name) and statement.blocks
        ]
        visible.update(own)
        for inner in statement.blocks:
            _block(inner, visible)
        visible.difference_update(own)
        declares = isinstance(statement, ir.Declare | ir.DeclareArray)
        added.append(next(iter(vars(statement).values())) if declares else statement)
        assert added[-1] not in visible or isinstance(statement, ir.SourceLine), "defined twice"
        visible.add(added[-1])
    visible.difference_update(added)


def _statement(statement: ir.Statement, visible: set[object]) -> None:
    match statement:
        case ir.Operation(type_, name, operands):
            shared = operands[1:] if name == "select" else () if name in ("lane", "with_lane") else operands
            assert len({operand.type for operand in shared}) <= 1, f"{name} mixes {[each.type for each in operands]}"
            if name == "select" or (name in ops.OPERATIONS and ops.OPERATIONS[name].result == "same"):
                assert type_ == operands[-1].type, f"{name} of {operands[-1].type} gives {type_}"
            if name == "bitcast":
                assert types.size_of(type_) == types.size_of(operands[0].type)
        case ir.Declare() | ir.Write():
            assert statement.variable.type == statement.value.type
            assert isinstance(statement, ir.Declare) or statement.variable in visible
        case ir.Read():
            assert statement.variable in visible and statement.variable.type == statement.type
        case ir.Load() | ir.Store() | ir.Atomic():
            assert types.scalar_of(statement.guard.type) is types.BOOL
            assert types.scalar_of(statement.index.type) in (types.U32, types.U64)
            assert statement.memory.space != "local" or statement.memory in visible
            assert statement.memory.writable or isinstance(statement, ir.Load) or not statement.inputs[2:]
        case ir.If():
            assert statement.condition.type is types.BOOL
        case ir.For():
            assert {each.type for each in statement.inputs} == {statement.counter.type}
        case ir.Leave():
            assert statement.label in visible
