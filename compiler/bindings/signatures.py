"""What a signature says before any launch has filled in its generics."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cubec.compiler import limits, types
from cubec.compiler.check import declared, impls, kernels
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree


class OpenSignature:
    """The declared types of one kernel, struct or enum."""

    def __init__(self, program: Program, definition: Definition) -> None:
        self.checker, self.definition = TypeChecker(program), definition
        self.scope = declared.item_scope(self.checker, definition, {})

    def type_of(self, written: tree.Node) -> types.Type:
        """With holes for generics. A type that needs their values is one hole: the launch will check it."""
        try:
            with limits.deep_recursion():
                return declared.resolve(self.checker, self.scope, written)
        except CompileError:
            if isinstance(written, tree.ReferenceType):
                return types.Reference(types.Hole(), written.mutable)
            return types.Hole()

    def traits(self, name: str) -> list[Definition | str]:
        """The bounds of a generic. Those that are built in are given by name."""
        bounds = [bound for each in self.definition.item.generics if each.name == name for bound in each.bounds]
        return [impls.resolve_trait(self.checker, self.scope, bound) for bound in bounds]

    def implementors(self, generic: str) -> Iterator[list[types.Type]]:
        """Of each user's trait that bounds it. There are none if a generic impl leaves the list open."""
        for trait in self.traits(generic):
            if isinstance(trait, Definition) and not trait.module.is_library:
                with limits.deep_recursion():
                    found = impls.implementors(self.checker, trait)
                yield found if len(found) == len(self.checker.program.index.by_trait.get(trait, [])) else []

    def is_inferred(self, generic: str) -> bool:
        """Whether an argument may decide this generic of the kernel, so that a call need not name it."""
        written = [each.type for each in kernels.function_of(self.definition).parameters]
        written += [bound for each in self.definition.item.generics for bound in each.bounds]
        return any(generic in re.findall(r"\w+", each.span.text) for each in written)


def tile_parameters(program: Program, kernel: Definition) -> list[str]:
    """The names of those that are a tile, or an option of one."""

    def is_tile(type_: types.Type) -> bool:
        if isinstance(type_, types.Enum) and type_.is_option:
            return is_tile(type_.parts[0])
        return isinstance(type_, types.Reference) and types.is_std(type_.target, "Tile")

    with limits.COMPILER_LOCK:
        signature = OpenSignature(program, kernel)
        return [each.name for each in kernels.function_of(kernel).parameters if is_tile(signature.type_of(each.type))]


def sequence_parameters(program: Program, kernel: Definition) -> list[str]:
    """The names of the run-time parameters that take a sequence of numbers, such as a vector."""
    # Resolving a type is slow beside a warm start, and most are plainly something else.
    candidates = [
        each
        for each in kernels.function_of(kernel).parameters
        if not (each.comptime or isinstance(each.type, tree.ReferenceType) or each.type.span.text in types.SCALARS)
    ]
    with limits.COMPILER_LOCK:
        found = {each.name: OpenSignature(program, kernel).type_of(each.type) for each in candidates}
    return [name for name, it in found.items() if isinstance(it, types.Array | types.Line) or types.is_sequence(it)]


def types_and_constants(program: Program) -> dict[str, Definition]:
    """Those that the root file defines or imports, by their names there."""
    kinds = tree.Struct | tree.Enum | tree.TypeAlias | tree.Const
    found = {name: program.find(program.root, name) for name in program.names(program.root)}
    return {name: each for name, each in found.items() if isinstance(each, Definition) and isinstance(each.item, kinds)}


def place_of(definition: Definition) -> tuple[str, str]:
    """Its module and its name, which find it in any load of the same program."""
    module = definition.module
    return module.name if module.is_library else module.source.name, definition.name
