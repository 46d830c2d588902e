"""Lists what a name could mean where it stands. Completion offers all of it, and hover takes the first that fits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from cubec.compiler import types
from cubec.compiler.check import declared, impls, iteration, paths, views
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.context import Scope
from cubec.compiler.check.modules import PRELUDE, Definition, Module, Program, folder_at
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.samples.arguments import mentions_blocks
from cubec.compiler.syntax import tree
from cubec.editor import inference, symbols, vocabulary
from cubec.editor.documents import Documents
from cubec.editor.mentions import Frame, Mention
from cubec.editor.symbols import Symbol

# For a built-in bound, a type whose members stand for those of any type that meets it.
_STAND_INS = {"Float": types.F32, "Int": types.I32, "Numeric": types.I32}


class Lookup:
    def __init__(self, documents: Documents, program: Program, module: Module) -> None:
        self._documents, self._program, self._module = documents, program, module
        self._checker = TypeChecker(program)

    def symbol(self, mention: Mention) -> Symbol | None:
        return next((each for each in self.candidates(mention) if each.name == mention.segment.name), None)

    def candidates(self, mention: Mention) -> Iterator[Symbol]:
        """One that comes earlier hides a later one of the same name."""
        with suppress(CompileError):
            if mention.role == "declaration":
                yield symbols.of_declaration(mention.subject)
            elif mention.role == "member":
                yield from self._after_dot(mention.subject, mention.frame)
            elif mention.role == "field":
                yield from self._fields_of_path(mention.subject, mention.frame)
            elif mention.role == "import" or (0 < len(mention.before) <= 2 and mention.before[0].name == "std"):
                yield from self._importable(mention)
            elif mention.before:
                yield from self._after_colons(mention)
            else:
                yield from self._in_scope(mention)

    def described(self, symbol: Symbol) -> Symbol:
        """With a variable's type, if the source leaves it out and the checker can find it."""
        if symbol.kind != "Variable" or not isinstance(symbol.meaning, tuple):
            return symbol
        local, frame = symbol.meaning
        function = None if symbols.declared_type(local) else self._function(frame)
        found = function and inference.type_of_local(self._program, function, local, frame)
        if not found:
            return symbol
        type_, sample = found
        summary = "\n\n".join(filter(None, (symbol.summary, sample and f"With `{sample}`")))
        return symbol._replace(signature=f"{symbol.signature}: {type_}", summary=summary)

    # Where a frame stands in the program

    def _module_at(self, frame: Frame) -> Module:
        module = self._module
        for each in reversed(list(frame.outward())):
            if isinstance(each.node, tree.Block):
                with suppress(CompileError):
                    module = self._program.inside(module, each.node)
        return module

    def _definition(self, frame: Frame) -> Definition | None:
        """Of the item around it. One that was left out of the program gets a definition of its own."""
        holder = next((each for each in frame.outward() if each.is_item), None)
        if not (holder and holder.parent and isinstance(item := holder.node, tree.Item)):
            return None
        module = self._module_at(holder)
        owner = self._definition(holder.parent) if isinstance(holder.parent.node, tree.Trait | tree.Impl) else None
        known = owner.members.values() if owner else (*module.definitions.values(), *self._program.impls)
        return next((each for each in known if each.item is item), None) or Definition(item, module, owner)

    def _function(self, frame: Frame) -> Definition | None:
        """The function around it, if the checker can be given that."""
        found = self._definition(frame)
        if not (found and isinstance(found.item, tree.Function) and found.item.body):
            return None
        return found if not found.item.is_kernel or self._program.kernels.get(found.name) is found else None

    def _scope(self, frame: Frame) -> Scope:
        """With a hole for each generic."""
        definition = self._definition(frame)
        scope = declared.item_scope(self._checker, definition, {}) if definition else Scope(self._module)
        scope.module = self._module_at(frame)
        if definition and isinstance(definition.item, tree.Impl):
            scope.names["Self"] = declared.resolve(self._checker, scope, definition.item.subject)
        scope.names.setdefault("Self", types.Hole("Self"))
        return scope

    # Bare names

    def _in_scope(self, mention: Mention) -> Iterator[Symbol]:
        module, role = self._module_at(mention.frame), mention.role
        for local, frame in mention.frame.visible():
            symbol = symbols.of_local(local, frame)
            is_constant = getattr(local.declaration, "comptime", False)
            if symbol.kind != "Variable" or (
                (role in ("value", "binding") or is_constant) and not self._is_matched(module, frame, local.name)
            ):
                yield symbol
        for name in self._program.names(module):
            if found := self._program.find(module, name):
                yield symbols.of_found(name, found)
        yield from symbols.of_entries(vocabulary.VALUES, "Constant")
        yield from symbols.of_entries(vocabulary.FUNCTIONS, "Function")
        yield from symbols.of_entries(vocabulary.TYPES, "Struct")
        yield from symbols.of_entries(vocabulary.TRAITS, "Interface")
        yield Symbol("std", "Module", "mod std", "The library that comes with cubec")
        yield from self._members(self._program.library_item("option", "Option"))
        for name, library in PRELUDE.items():
            yield symbols.of_found(name, self._program.library_item(library, name))

    def _is_matched(self, module: Module, frame: Frame, name: str) -> bool:
        """Whether a name in an arm's pattern is a constant or a variant, and so binds nothing."""
        if not isinstance(frame.node, tree.Match):
            return False
        found = self._program.find(module, name, prelude=False)
        return name == "None" or (isinstance(found, Definition) and isinstance(found.item, tree.Const | tree.Variant))

    # After `::`

    def _importable(self, mention: Mention) -> Iterator[Symbol]:
        module, before = self._module_at(mention.frame), mention.before
        if before and (found := self._imported(module, before)):
            yield from self._exports(found) if isinstance(found, Module) else self._members(found)
        for path in self._documents.beside(folder_at(module, before)):
            if path.stem.isidentifier() and str(path) != module.source.name:
                # Loading every module of a folder takes seconds, so only the one that is named is loaded.
                is_named = path.stem == mention.segment.name
                found = self._imported(module, (*before, mention.segment)) if is_named else None
                yield symbols.of_found(path.stem, found) if found else Symbol(path.stem, "Module", f"mod {path.stem}")
        if not before:
            yield from (each for each in self._in_scope(mention) if each.kind == "Enum" or each.name == "std")

    def _imported(self, module: Module, path: tuple[tree.Segment, ...]) -> Definition | Module | None:
        importer = module.inner()
        importer.imports["_"] = tree.Import(path, "_"), False
        with suppress(CompileError):
            return self._program.find(importer, "_")
        # An enum of this file.
        return None if path[1:] else self._program.find(module, path[0].name)

    def _exports(self, module: Module) -> Iterator[Symbol]:
        for name in self._program.names(module):
            with suppress(CompileError):
                found = self._program.exported(module, tree.Segment(name, Span(module.source, 0, 0)))
                yield symbols.of_found(name, found)

    def _members(self, owner: Definition) -> Iterator[Symbol]:
        return (symbols.of_found(name, member) for name, member in owner.members.items())

    def _named(self, segments: tuple[tree.Segment, ...], frame: Frame) -> object:
        symbol = self.symbol(Mention(segments[-1], "type", frame, segments[:-1]))
        return symbol and symbol.meaning

    def _after_colons(self, mention: Mention) -> Iterator[Symbol]:
        before, frame = mention.before, mention.frame
        owner = self._named(before, frame)
        if isinstance(owner, Module):
            yield from self._exports(owner)
        elif isinstance(owner, Definition) and isinstance(owner.item, tree.Trait):
            yield from self._members(owner)
        else:
            subject = declared.resolve(self._checker, self._scope(frame), tree.Path(mention.segment.span, before))
            yield from self._associated(subject, frame, before[-1].span)

    def _associated(self, subject: types.Type, frame: Frame, span: Span) -> Iterator[Symbol]:
        """All that a type has: its variants, constants and functions."""
        if isinstance(subject, types.Hole | types.Opaque):
            yield from self._of_bounds(self._bounds(subject, frame, span), frame, span)
            return
        if isinstance(subject, types.Enum) and isinstance(subject.declaration, Definition):
            yield from self._members(subject.declaration)
        if isinstance(subject, types.Line):
            yield from symbols.of_entries(vocabulary.LINE_CONSTRUCTORS, "Function")
        if isinstance(subject, types.Block):
            yield from symbols.of_entries(vocabulary.BLOCK_CONSTRUCTOR, "Function")
        if isinstance(subject, types.Scalar):
            values = {name: known.value for name, known in paths.scalar_constants(subject).items()}
            for name, value in (values | (paths.MATH_CONSTANTS if subject.is_float else {})).items():
                yield Symbol(name, "Constant", f"const {name}: {'u32' if name == 'BITS' else subject} = {value}")
        yield from symbols.of_entries(vocabulary.methods(subject), "Method")
        scope = Scope(self._module)
        for each in [subject, *([types.Buffer(subject.element)] if isinstance(subject, types.Array) else [])]:
            for name in dict.fromkeys(impls.member_names(self._checker, each, span)):
                # Private ones are refused.
                with suppress(CompileError):
                    if member := impls.find_member(
                        self._checker, scope, each, tree.Segment(name, span), fit=lambda _: 0
                    ):
                        yield symbols.of_found(name, member.definition)
        scalar = subject.element if isinstance(subject, types.Block) else subject
        for name, function in paths.in_library(self._checker, scalar).items():
            yield symbols.of_found(name, function)._replace(kind="Method")

    def _bounds(self, subject: types.Hole | types.Opaque, frame: Frame, span: Span) -> list[Definition | str]:
        written: Iterable[tree.Path] = ()
        if isinstance(subject, types.Opaque):
            written = [inference.path(span, *map(str.strip, subject.bound.partition("<")[0].split("::")))]
        else:
            match next((local.declaration for local, _ in frame.visible() if local.name == subject.name), None):
                case tree.Generic(bounds=bounds):
                    written = bounds
                case tree.Trait(name=name):
                    written = [inference.path(span, name)]
        return self._traits(self._module_at(frame), written)

    def _traits(self, module: Module, bounds: Iterable[tree.Path]) -> list[Definition | str]:
        return [impls.resolve_trait(self._checker, Scope(module), bound) for bound in bounds]

    def _of_bounds(self, traits: list[Definition | str], frame: Frame, span: Span) -> Iterator[Symbol]:
        for trait in traits:
            if isinstance(trait, Definition) and isinstance(trait.item, tree.Trait):
                yield from self._members(trait)
                traits += [each for each in self._traits(trait.module, trait.item.supertraits) if each not in traits]
            elif isinstance(trait, str) and trait in _STAND_INS:
                of_floats = {each.name for each in self._associated(types.F32, frame, span)}
                for each in self._associated(_STAND_INS[trait], frame, span):
                    if trait != "Numeric" or each.name in of_floats:
                        # A constant's type and value are the stand-in's.
                        yield each._replace(signature=f"const {each.name}") if each.kind == "Constant" else each

    # After `.`, and in a struct's braces

    def _fields_of_path(self, path: tree.Path, frame: Frame) -> Iterator[Symbol]:
        found = self._named(path.segments, frame)
        if isinstance(found, Definition) and isinstance(found.item, tree.Variant):
            yield from map(symbols.of_declaration, found.item.fields)
        else:
            yield from self._fields_of_type(declared.resolve(self._checker, self._scope(frame), path))

    def _fields_of_type(self, subject: types.Type) -> Iterator[Symbol]:
        if subject is types.TARGET:
            yield from symbols.of_entries(vocabulary.TARGET_FIELDS, "Field")
        elif isinstance(subject, types.Tuple):
            yield from (Symbol(str(at), "Field", f"{at}: {item}") for at, item in enumerate(subject.items))
        elif isinstance(subject, types.Struct) and (self._module.is_library or not views.is_handle(subject)):
            assert isinstance(subject.declaration, Definition) and isinstance(subject.declaration.item, tree.Struct)
            yield from map(symbols.of_declaration, subject.declaration.item.fields)

    def _after_dot(self, base: tree.Expression, frame: Frame) -> Iterator[Symbol]:
        if iteration.is_iterator(base):
            yield from symbols.of_entries(vocabulary.ITERATOR_METHODS, "Method")
            return
        if (subject := self._receiver(base, frame)) is None:
            return
        yield from self._fields_of_type(subject)
        is_memory = isinstance(subject, types.Array | types.Buffer | types.Tensor) or views.is_handle(subject)
        if (is_memory or types.is_std(subject, "Tile")) and self._may_hold_blocks(frame):
            yield from symbols.of_entries(vocabulary.BLOCK_ACCESS, "Method")
        for each in (subject, *subject.parts) if types.is_std(subject, "TypedView") else (subject,):
            yield from (symbol for symbol in self._associated(each, frame, base.span) if symbol.kind == "Method")
        if isinstance(subject, types.Array | types.Buffer):
            yield from symbols.of_entries(vocabulary.ITERATORS, "Method")
        if is_memory:
            yield from symbols.of_entries(vocabulary.VIEW_METHOD, "Method")

    def _may_hold_blocks(self, frame: Frame) -> bool:
        """In a block kernel, or in a plain function of a file that has blocks."""
        function = self._definition(frame)
        if function and function.is_kernel:
            return any(name == "block" for each in function.item.attributes for name, _ in each.arguments)
        return mentions_blocks(self._program)

    def _receiver(self, base: tree.Expression, frame: Frame) -> types.Type | None:
        """A declared type comes first, since it keeps generics open where the checker would fill in a sample."""
        with suppress(CompileError):
            if (found := self._declared(base, frame)) not in (None, types.Hole()):
                return found
        # Borrowed, since an atomic or a buffer is no value.
        function, borrowed = self._function(frame), tree.Unary(base.span, "&", base)
        inferred = function and inference.type_of(self._program, function, borrowed, frame)
        return inferred[0].parts[0] if inferred else None

    def _declared(self, base: tree.Expression, frame: Frame) -> types.Type | None:
        found: types.Type | None = None
        if isinstance(base, tree.Path) and base.name:
            local, holder = next((each for each in frame.visible() if each[0].name == base.name), (None, frame))
            if local and (written := symbols.declared_type(local)):
                found = declared.resolve(self._checker, self._scope(holder), written)
            elif not local and base.name == "TARGET":
                found = types.TARGET
        elif isinstance(base, tree.Member):
            owner = self._declared(base.base, frame)
            if isinstance(owner, types.Struct) and base.segment.name in owner.names:
                found = owner.items[owner.names.index(base.segment.name)]
        return found.target if isinstance(found, types.Reference) else found
