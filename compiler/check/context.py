"""The state of checking: one specialisation, one function body, one scope."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from cubec.compiler import limits, typed
from cubec.compiler.check.inference import Bindings, Pending
from cubec.compiler.check.modules import Definition, Module, Program
from cubec.compiler.errors import CompileError, LocatedError, Span, keep_out_of_library
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target, default_target
from cubec.compiler.types import USIZE, Known, OpenSize, Scalar, Type

Meaning = typed.Variable | Known | Type
Rule = Callable[["Body", Any, Type | None], typed.Expression]
Result = TypeVar("Result")
# The types chosen for literals, by the node's id and the count of visits to it, since a loop may be unrolled.
Pins = dict[tuple[int, int], Scalar]

OPEN_LINE_SIZE = OpenSize("LINE_SIZE")
_ANY_TARGET = default_target("cuda")


class OpenValueError(CompileError):
    """A constant was needed that only a launch can supply. In a signature, that leaves a size open."""


class LevelError(CompileError):
    """Code for units in a block kernel, or the reverse. The fault may lie with the call that led there."""


@dataclass(eq=False)
class Checker:
    """Expressions, types and constants contain one another, so a module here may need one that imports it.

    It reaches that one through the class variables, which `checker.TypeChecker` supplies.
    """

    rules: ClassVar[dict[type, Rule]]
    written_type: ClassVar[Callable[[Checker, Scope, tree.Node], Type]]
    associated_type: ClassVar[Callable[[Checker, Type, tree.Segment, Scope], Type]]
    check_bounds: ClassVar[Callable[[Checker, Definition, Bindings, Span], None]]
    declared_constant: ClassVar[Callable[[Checker, Scope, tree.Const], Known]]
    call_member: ClassVar[staticmethod[..., typed.Expression]]

    program: Program
    # The default serves where no target is known yet, as for a signature.
    target: Target = _ANY_TARGET
    line_size: int = OPEN_LINE_SIZE
    usize: Scalar = USIZE[32]
    cube_dim: tuple[int, int, int] | None = None
    # The type of POS, in a kernel launched over a shape.
    position_type: Type | None = None
    # What the code in hand is written for. None for a function that is checked with no kernel.
    level: Literal["units", "blocks"] | None = None
    # Whether any block type has been made. Until one is, no value needs a look.
    knows_blocks: bool = False
    # The same for `#[scoped]` structs.
    knows_scoped: bool = False
    memo: dict[Any, Any] = field(default_factory=dict)
    active: set[Any] = field(default_factory=set)
    expressions: int = 0
    steps: int = 0
    depth: int = 0
    calls: int = 0
    # Repeated passes over a body are not counted against the limits. This is how much was left out, as a share of them.
    refunded: float = 0
    # The bodies that are in their first pass, outermost first. They nest, since a `const` in a function is a body too.
    first_passes: list[Body] = field(default_factory=list)

    def once(self, key: Any, name: str, span: Span, compute: Callable[[], Result]) -> Result:
        """Memoises a type, constant or impl look-up, and refuses one that needs itself."""
        if key not in self.memo:
            if key in self.active or len(self.active) > limits.CALL_DEPTH:
                raise CompileError(f"`{name}` is defined in terms of itself", span)
            self.active.add(key)
            try:
                self.memo[key] = compute()
            except LocatedError as error:
                keep_out_of_library(error, span)
                raise
            finally:
                self.active.remove(key)
        result: Result = self.memo[key]
        return result

    def require_units(self, what: str, span: Span, hint: str) -> None:
        if self.level == "blocks":
            message = f"a block kernel cannot use {what}: it is written for a whole cube, and has no units of its own"
            raise LevelError(message, span, hint)

    def require_blocks(self, span: Span) -> None:
        if self.level == "units":
            message = "a block belongs to a whole cube, so only the body of a block kernel can hold one"
            raise LevelError(message, span, "a block kernel has `#[launch(over = shape, block = sizes)]`")

    def count(self, amount: int, span: Span) -> None:
        self.expressions += amount
        if self.expressions > limits.CHECKED_EXPRESSIONS:
            message = f"this kernel unrolls to more than {limits.CHECKED_EXPRESSIONS:,} expressions"
            raise CompileError(message, span, "use a plain `for` for the outer loops")


class Assumption(NamedTuple):
    """A bound that the current function may rely on, such as `T: Shape`, with the generics filled in."""

    subject: Type
    trait: Definition
    arguments: Bindings


@dataclass(eq=False)
class Scope:
    module: Module
    names: dict[str, Meaning] = field(default_factory=dict)
    parent: Scope | None = None
    assumptions: tuple[Assumption, ...] = ()
    # The item that it is inside.
    item: Definition | None = None

    def child(self) -> Scope:
        return Scope(self.module, {}, self, self.assumptions, self.item)

    def find(self, name: str, skip_variables: bool = False) -> Meaning | None:
        scope: Scope | None = self
        while scope:
            found = scope.names.get(name)
            if found is not None and not (skip_variables and isinstance(found, typed.Variable)):
                return found
            scope = scope.parent
        return None

    def visible(self) -> list[str]:
        return [*self.names, *(self.parent.visible() if self.parent else ())]


@dataclass(eq=False)
class Exit:
    """Somewhere that `return`, `break` or `continue` can go."""

    label: typed.Label
    expected: Type | None
    branch_depth: int
    # The type of the values that have left through it so far.
    type: Type | None = None


@dataclass(eq=False)
class LoopExits:
    name: str | None
    end: Exit
    # None for a labelled block.
    next: Exit | None
    takes_value: bool = False


@dataclass(eq=False)
class Body:
    checker: Checker
    scope: Scope
    # What the first pass learned about literals. None during that pass.
    pins: Pins | None = None
    # The literals that a repeated first pass tries with 64 bits.
    wide: Pins = field(default_factory=dict)
    # For each cast to 64 bits: its span, its operand, and the default (`f32` or `i32`) that it overrides.
    widened: list[tuple[Span, typed.Expression, Scalar]] = field(default_factory=list)
    arithmetic: set[typed.Expression] = field(default_factory=set)
    pending: dict[tuple[int, int], Pending] = field(default_factory=dict)
    visits: Counter[int] = field(default_factory=Counter)
    returns: Exit | None = None
    loops: tuple[LoopExits, ...] = ()
    # How many run-time branches and loops enclose the expression in hand.
    branch_depth: int = 0

    @property
    def usize(self) -> Scalar:
        return self.checker.usize

    def call(self, receiver: typed.Expression, name: str, span: Span, *arguments: typed.Expression) -> typed.Expression:
        """A method that the syntax implies."""
        return self.checker.call_member(self, receiver, tree.Segment(name, span), arguments, None, span)

    def literal_type(self, literal: tree.Node, default: Scalar) -> Scalar:
        """The type of a literal whose context has not said yet."""
        self.visits[id(literal)] += 1
        key = id(literal), self.visits[id(literal)]
        if self.pins is not None:
            return self.pins.get(key, default)
        if key in self.wide:
            return self.wide[key]
        self.pending[key] = Pending(default.name, default.kind, default.bits, default.mantissa_bits)
        return self.pending[key]

    @contextmanager
    def nested(self, branches: bool = False, loop: LoopExits | None = None) -> Iterator[None]:
        outer = self.scope, self.branch_depth, self.loops
        self.scope = self.scope.child()
        self.branch_depth += branches
        self.loops += (loop,) if loop else ()
        try:
            yield
        finally:
            self.scope, self.branch_depth, self.loops = outer
