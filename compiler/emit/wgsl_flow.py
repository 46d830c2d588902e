"""What the WGSL printer must know about a kernel's control flow."""

from collections.abc import Iterator

from cubec.compiler.ir import nodes as ir


def storage_barriers(body: ir.Block) -> set[ir.Statement]:
    """The barriers that can run between two accesses to one writable buffer, and so must order buffer memory."""
    first: dict[ir.Memory, int] = {}
    last: dict[ir.Memory, int] = {}
    barriers: dict[ir.Statement, int] = {}
    for time, statements in enumerate(_in_run_order(body)):
        for statement in statements:
            if ir.is_barrier(statement):
                barriers[statement] = time
            elif isinstance(statement, ir.Access) and statement.memory.space == "buffer" and statement.memory.writable:
                first.setdefault(statement.memory, time)
                last[statement.memory] = time
    return {each for each, time in barriers.items() if any(first[one] <= time <= last[one] for one in first)}


def _in_run_order(block: ir.Block) -> Iterator[Iterator[ir.Statement]]:
    """The statements in order. Those of one loop come together, since each can run both before and after another."""
    for statement in block:
        if isinstance(statement, ir.If):
            yield from _in_run_order(statement.then + statement.otherwise)
        else:
            yield ir.walk([statement])


def has_endless_loop(body: ir.Block) -> bool:
    return any(isinstance(each, ir.Loop) and ir.jumps(each.body) <= {"continue"} for each in ir.walk(body))
