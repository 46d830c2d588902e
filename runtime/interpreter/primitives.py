"""The table of operations that involve other units, memory as a whole, or hardware that works asynchronously.

A *form* is `form(strand, *operands)`, and gives the result, or None if there is none. Operands are as `values`
describes, so a reference is a `Place`. `collectives` has the built-in forms. A `#[primitive]` function of the library
has the form of its own name, or for a method `Type::name`, which reads its generics with `strand.constant`. `evaluate`
imports each file of forms.

    @primitive("barrier_wait", apart=True)
    def _wait(strand, barrier, parity):
        state = strand.batch.state[barrier.store.memory, int(strand.of_active(barrier.address)[0])]
        yield from strand.wait(lambda: state.phase % 2 != parity[0], "at this barrier")
        strand.order.acquire(strand.active, state.clock)

**Running apart.** Most kernels run many cubes as one strand, and a form works on all of its planes at once. If a kernel
has a form that is marked `apart`, it runs one cluster at a time, and each strand is one plane of the cube in slot
`strand.slots[0]`. Such a form may:

- block, as a generator, with `yield from strand.wait(...)` or `strand.meet(...)`. Other strands run meanwhile, and if
  none can, the deadlock is reported with every place that waits;
- order accesses with the clocks of `strand.order` (see `ordering`).

Any form may keep plain Python objects in `strand.batch.state`, and leave a check in `strand.batch.last_checks`.

**Memory.** `places.read` and `places.write` serve for any place. For many cells a unit, use `strand.load` and
`strand.store` with `place.store` and cells counted from `place.address`. The same shared variable of another cube in
the cluster lies `prod(place.store.shape[1:])` cells away for each slot.

**Asynchronous work.** Move the data at once, passing `agent=strand.order.agent(key, name)`, with one key for each queue
that finishes in order. Keep `strand.order.progress(agent)` where the wait will find it, and let the wait acquire it.
Until then any access that conflicts is reported, so no kernel can see that the data moved early.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cubec.compiler import typed

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Form(NamedTuple):
    function: Callable[..., Any]
    apart: bool
    # Whether it is a deadlock if only part of a plane reaches it.
    whole_planes: bool
    # The operands that it gets as places, though they are passed by value.
    by_place: tuple[int, ...] = ()


FORMS: dict[str, Form] = {}


def primitive(
    *names: str, apart: bool = False, whole_planes: bool = False, by_place: tuple[int, ...] = ()
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        FORMS.update(dict.fromkeys(names, Form(function, apart, whole_planes, by_place)))
        return function

    return register


def name_of(expression: typed.Expression) -> str:
    """The name under which an expression would be in the table."""
    if isinstance(expression, typed.Primitive):
        return expression.name if expression.function.span.in_library else ""
    return expression.operation if isinstance(expression, typed.Apply) else ""
