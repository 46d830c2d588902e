"""Loads a file with everything that it imports, and finds items by name."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from cubec.compiler import types
from cubec.compiler.errors import CompileError, Error, Source, Span, did_you_mean, trying_to
from cubec.compiler.syntax import tree

Parser = Callable[[Source], tuple[tree.Item, ...]]

LIBRARY = Path(__file__).parents[2] / "library" / "std"
# Names that need no `use`, and the `std` module of each. A module is loaded only when one is named.
PRELUDE = {"Option": "option", "VirtualTensor": "tensor", "TensorMap": "tensor_map"}
PRELUDE |= dict.fromkeys(("Layout", "View", "TypedView"), "view")
# Rust's attributes that ask for what already holds here.
_IGNORED_ATTRIBUTES = {"allow", "derive", "inline", "must_use", "repr"}


@dataclass(eq=False, repr=False)
class Definition:
    item: tree.Item
    module: Module
    owner: Definition | None = None
    members: dict[str, Definition] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.item.name
        self.qualified_name = f"{self.module.name}::{self.name}"
        wraps = [value for each in self.item.attributes if each.name == "wraps" for _, value in each.arguments]
        self.wrapped = wraps[0].span.text if wraps else None
        self.is_scoped = any(each.name == "scoped" for each in self.item.attributes)

    @property
    def is_kernel(self) -> bool:
        return isinstance(self.item, tree.Function) and self.item.is_kernel

    @property
    def body_text(self) -> str:
        return self.item.body.span.text if isinstance(self.item, tree.Function) and self.item.body else ""


@dataclass(eq=False, repr=False)
class Module:
    name: str
    source: Source
    folder: Path
    # Of the file that was loaded first, which `crate::` starts from.
    root_folder: Path
    program: Program
    # The items of a block form a module too, inside this one.
    parent: Module | None = None
    definitions: dict[str, Definition] = field(default_factory=dict)
    imports: dict[str, tuple[tree.Import, bool]] = field(default_factory=dict)
    globs: list[tuple[tree.Import, bool]] = field(default_factory=list)

    @property
    def is_library(self) -> bool:
        return self.name.startswith("std::")

    def declares(self, name: str) -> bool:
        return name in self.definitions or name in self.imports

    def inner(self) -> Module:
        return Module(self.name, self.source, self.folder, self.root_folder, self.program, self)


@dataclass
class ImplIndex:
    """An index of `Program.impls`. That list grows as modules load, and `impls.py` indexes the new ones on use."""

    traits: dict[Definition, Definition | None] = field(default_factory=dict)
    by_trait: dict[Definition | None, list[Definition]] = field(default_factory=dict)
    by_member: dict[str, list[Definition]] = field(default_factory=dict)


# The names that a search has reached, so that imports in a cycle end.
Visited = set[tuple[Module, str]]


def read_source(path: Path) -> Source:
    with trying_to(f"read {path}"):
        # Bytes that are not UTF-8 do no harm in a comment, and are a syntax error anywhere else.
        return Source(str(path), path.read_text(encoding="utf-8-sig", errors="replace"))


class Files:
    """Where a program's imports are found: by default, on disk."""

    def has(self, path: Path) -> bool:
        try:
            return path.is_file()
        except OSError:
            return False

    def read(self, path: Path) -> Source:
        return read_source(path)

    def identity(self, path: Path) -> Path:
        """The same for any two paths to one file."""
        return path.resolve()


DISK = Files()


class Program:
    def __init__(
        self, source: Source, folder: Path, parse: Parser, path: Path | None = None, files: Files = DISK
    ) -> None:
        self.parse, self._files = parse, files
        # Each path by which a user's file was reached.
        self.paths: dict[Path, Module] = {}
        self._inner_imports: list[tuple[Module, tree.Import]] = []
        self.impls: list[Definition] = []
        self.index = ImplIndex()
        self._modules: dict[Path | None, Module] = {}
        # Look-ups that succeeded, since each asks the file system.
        self._libraries: dict[str, Module] = {}
        self._found: dict[tuple[Module, str], Definition | Module | None] = {}
        self._unchecked: list[Module] = []
        self._root_folder = folder
        self._inner: dict[tree.Node, Module] = {}
        self.root = self._add("crate", source, folder, path and files.identity(path))
        self.paths |= {path: self.root} if path else {}
        self._check_imports()
        self._load_inner_imports()
        texts = [(module.name, module.source.name, module.source.text) for module in self.user_modules]
        self.digest = hashlib.sha256(ascii(texts).encode()).hexdigest()

    @property
    def modules(self) -> list[Module]:
        return list(self._modules.values())

    @property
    def user_modules(self) -> list[Module]:
        return [module for module in self.modules if not module.is_library]

    @property
    def kernels(self) -> dict[str, Definition]:
        """Those of the root file, its own and imported."""
        found = {name: self.find(self.root, name, prelude=False) for name in self.names(self.root)}
        return {name: entry for name, entry in found.items() if isinstance(entry, Definition) and entry.is_kernel}

    def find(self, module: Module, name: str, prelude: bool = True) -> Definition | Module | None:
        """What a bare name means inside a module."""
        if (key := (module, name)) not in self._found:
            entry = self._find(module, name, False, set())
            self._found[key] = entry or (module.parent and self.find(module.parent, name, prelude=False))
        entry = self._found[key]
        if entry is None and prelude and name in PRELUDE:
            return self.library_item(PRELUDE[name], name)
        return entry

    def inside(self, module: Module, block: tree.Block) -> Module:
        """What is visible in a block: its own items, then the module's."""
        if block not in self._inner:
            if items := [statement for statement in block.statements if isinstance(statement, tree.Item)]:
                module = replace(module.inner(), name=f"{module.name}@{block.span.start}")
                _check_inner_impls(items)
                self._fill(module, items)
                self._check_imports()
            self._inner[block] = module
        return self._inner[block]

    def names(self, module: Module) -> list[str]:
        names = [*module.definitions, *module.imports, *(self.names(module.parent) if module.parent else ())]
        for glob, _ in module.globs:
            source = self._glob_source(module, glob)
            names += [name for name, entry in source.definitions.items() if entry.item.public]
            names += [name for name, (_, public) in source.imports.items() if public]
        return names

    def library(self, name: str) -> Module:
        if name not in self._libraries:
            module = self._load(f"std::{name}", LIBRARY / f"{name.replace('::', '/')}.cube", None)
            self._check_imports()
            self._libraries[name] = module
        return self._libraries[name]

    def library_item(self, module: str, name: str) -> Definition:
        """One that the compiler relies on. An editor's copy of the file may have lost it."""
        found = self.library(module)
        if name not in found.definitions:
            raise CompileError(f"`std::{module}` must define `{name}`", Span(found.source, 0, 0))
        return found.definitions[name]

    def library_at(self, segments: list[tree.Segment]) -> Module:
        """Takes the segments that name a module off the front of what follows `std::`."""
        path = [segments.pop(0)]
        # A folder's file, as in `std::mma::nvidia::MmaSync`. Some file systems would take `Nvidia` for it too.
        if len(segments) > 1 and segments[0].name.islower():
            path += [segments.pop(0)] if (LIBRARY / path[0].name / f"{segments[0].name}.cube").is_file() else []
        if (name := "::".join(each.name for each in path)) not in self._libraries:
            self._module_at(self.root, (path[0]._replace(name="std"), *path), path[-1].span)
        return self.library(name)

    def _add(self, name: str, source: Source, folder: Path, identity: Path | None) -> Module:
        module = Module(name, source, folder, self._root_folder, self)
        self._fill(module, items := self.parse(source))
        self._modules[identity] = module
        if not module.is_library:
            self._inner_imports += [(module, entry) for entry in _inner_imports(source, items)]
        return module

    def _is_file(self, path: Path) -> bool:
        return (DISK if path.is_relative_to(LIBRARY) else self._files).has(path)

    def _load_inner_imports(self) -> None:
        """A body is checked only at a launch, but the digest must cover the files that its `use` names."""
        while self._inner_imports:
            module, entry = self._inner_imports.pop()
            for path in (entry.path[: end + 1] for end in range(len(entry.path))):
                if path[0].name != "std" and self._is_file(_file(module, path)):
                    self._module_at(module, path, path[-1].span)
            self._check_imports()

    def _fill(self, module: Module, items: Iterable[tree.Item]) -> None:
        impls = []
        for item in items:
            if isinstance(item, tree.Use):
                for entry in item.imports:
                    if entry.name == "*":
                        module.globs.append((entry, item.public))
                    else:
                        _refuse_twice(entry.name, entry.path[-1].span, [*module.definitions, *module.imports])
                        module.imports[entry.name] = entry, item.public
            elif isinstance(item, tree.Impl):
                impls.append(_define(item, module, None))
            else:
                if earlier := module.definitions.get(item.name):
                    error = CompileError(f"`{item.name}` is defined twice", item.span)
                    error.notes.append(("the first is here", earlier.item.span))
                    raise error
                _refuse_twice(item.name, item.span, module.imports)
                module.definitions[item.name] = _define(item, module, None)
        self.impls += impls
        self._unchecked.append(module)

    def _load(self, name: str, path: Path, wanted_at: Span | None) -> Module:
        is_library = name.startswith("std::")
        files = DISK if is_library else self._files
        if (identity := files.identity(path)) not in self._modules:
            try:
                source = files.read(path)
            except Error as error:
                raise (CompileError(str(error), wanted_at) if wanted_at else error) from None
            if is_library:
                source = Source(name.replace("::", "/") + ".cube", source.text, in_library=True)
            self._add(name, source, path.parent, identity)
        if not (module := self._modules[identity]).is_library:
            self.paths[path] = module
        return module

    def _check_imports(self) -> None:
        while self._unchecked:
            module = self._unchecked.pop()
            for name in module.imports:
                self.find(module, name, prelude=False)
            self.names(module)

    def _find(self, module: Module, name: str, public_only: bool, visited: Visited) -> Definition | Module | None:
        if definition := module.definitions.get(name):
            return definition if definition.item.public or not public_only else None
        if (module, name) in visited:
            return None
        visited.add((module, name))
        if name in module.imports:
            entry, public = module.imports[name]
            return self._imported(module, entry.path, visited) if public or not public_only else None
        for glob, public in module.globs:
            source = self._glob_source(module, glob)
            if (public or not public_only) and (found := self._find(source, name, True, visited)):
                return found
        return None

    def _imported(self, module: Module, path: tuple[tree.Segment, ...], visited: Visited) -> Definition | Module:
        *parents, last = path
        if variants := self._variants_at(module, tuple(parents), visited):
            return self.exported(variants, last, visited)
        if last.name == "self" and parents:
            return self._module_at(module, tuple(parents), last.span)
        if not parents or not self._is_file(_file(module, parents)):
            folder_exists = not parents or _file(module, path).parent.is_dir()
            return self._module_at(module, path if folder_exists else tuple(parents), last.span)
        parent = self._module_at(module, tuple(parents), last.span)
        if not parent.declares(last.name) and self._is_file(_file(module, path)):
            return self._module_at(module, path, last.span)
        return self.exported(parent, last, visited)

    def exported(self, module: Module, name: tree.Segment, visited: Visited | None = None) -> Definition | Module:
        if found := self._find(module, name.name, True, visited or set()):
            return found
        if name.name in module.definitions:
            raise CompileError(f"`{name.name}` is private to {module.source.name}", name.span, "declare it `pub`")
        hint = did_you_mean(name.name, set(self.names(module)) - {name.name})
        raise CompileError(f"{module.source.name} exports no `{name.name}`", name.span, hint)

    def _glob_source(self, module: Module, glob: tree.Import) -> Module:
        path = glob.path[:-1]
        return self._variants_at(module, path, set()) or self._module_at(module, path, glob.path[-1].span)

    def _variants_at(self, module: Module, path: tuple[tree.Segment, ...], visited: Visited) -> Module | None:
        """If the path names an enum, a module that holds its variants."""
        if not path or self._is_file(_file(module, path)):
            return None
        name, found = path[-1].name, None
        owner: Module | None = module
        if len(path) > 1:
            owner = (
                self._module_at(module, path[:-1], path[-1].span) if self._is_file(_file(module, path[:-1])) else None
            )
        while owner and not owner.declares(name) and owner.parent:
            owner = owner.parent
        if owner and owner.declares(name):
            found = self._find(owner, name, len(path) > 1, set(visited))
        elif owner and owner is not module and len(path) == 1:
            found = self.find(owner, name)
        if not (isinstance(found, Definition) and isinstance(found.item, tree.Enum)):
            return None
        return replace(found.module.inner(), parent=None, definitions=found.members)

    def _module_at(self, importer: Module, path: tuple[tree.Segment, ...], span: Span) -> Module:
        if not path:
            raise CompileError("`*` needs a module before it", span)
        file = _file(importer, path)
        name = "::".join(segment.name for segment in path)
        if not self._is_file(file):
            hint = did_you_mean(file.stem, (other.stem for other in file.parent.glob("*.cube")))
            if path[0].name == "std" and path[1:] and path[1].name in types.SCALARS:
                hint = f"constants belong to the type, as in `{path[1].name}::MAX` and `f32::PI`"
            place = f"module `{name}`" if path[0].name == "std" else f"file {file}"
            raise CompileError(f"there is no {place}", path[0].span.to(path[-1].span), hint)
        return self._load(name if path[0].name == "std" else f"{importer.name}/{name}", file, path[-1].span)


def folder_at(importer: Module, path: Iterable[tree.Segment]) -> Path:
    names = [".." if segment.name == "super" else segment.name for segment in path]
    start = {"std": LIBRARY, "crate": importer.root_folder, "self": importer.folder}.get(names[0]) if names else None
    return start.joinpath(*names[1:]) if start else importer.folder.joinpath(*names)


def _file(importer: Module, path: Iterable[tree.Segment]) -> Path:
    return Path(f"{folder_at(importer, path)}.cube")


def _inner_imports(source: Source, items: tuple[tree.Item, ...]) -> Iterator[tree.Import]:
    """Those inside blocks. Few files have any, and counting the keyword spares the others a walk."""
    waiting: list[object] = [item for item in items if not isinstance(item, tree.Use)]
    if len(re.findall(r"\b(?:use|mod)\b", source.text)) <= len(items) - len(waiting):
        return
    while waiting:
        node = waiting.pop()
        if isinstance(node, tree.Use):
            yield from node.imports
        elif isinstance(node, tree.Node | tuple):
            waiting += vars(node).values() if isinstance(node, tree.Node) else node


def _check_inner_impls(items: list[tree.Item]) -> None:
    """A block's impls are found only once the block is checked, so nothing before that may need them."""
    own = {item.name for item in items if isinstance(item, tree.Struct | tree.Enum)}
    for item in items:
        subject = item.subject if isinstance(item, tree.Impl) else None
        if subject and not (isinstance(subject, tree.Path) and subject.segments[0].name in own):
            message = "an impl inside a function must be for a type that is defined beside it"
            raise CompileError(message, subject.span, "move it out of the function")


def _refuse_twice(name: str, span: Span, taken: Iterable[str]) -> None:
    if name in taken:
        raise CompileError(f"`{name}` is defined twice", span)


def _refuse_repeats(names: Iterable[tuple[str, Span]]) -> None:
    taken: set[str] = set()
    for name, span in names:
        _refuse_twice(name, span, taken)
        taken.add(name)


def _define(item: tree.Item, module: Module, owner: Definition | None) -> Definition:
    definition = Definition(item, module, owner)
    names = [generic[:2] for generic in (*(owner.item.generics if owner else ()), *item.generics)]
    match item:
        case tree.Function():
            names += [(each.name, each.pattern.span) for each in item.parameters if each.name != "_"]
            if item.is_kernel and owner:
                raise CompileError("a kernel cannot be inside a trait or an impl", item.span)
            if item.has_receiver and not owner:
                raise CompileError("only a function in a trait or an impl takes `self`", item.span)
        case tree.Struct() | tree.Variant():
            _refuse_repeats(each[:2] for each in item.fields)
        case tree.Enum():
            if not item.variants:
                raise CompileError("an enum needs at least one variant", item.span)
            _refuse_repeats((variant.name, variant.span) for variant in item.variants)
            definition.members = {variant.name: _define(variant, module, definition) for variant in item.variants}
        case tree.Trait() | tree.Impl():
            _refuse_repeats((member.name, member.span) for member in item.members)
            for member in item.members:
                if not isinstance(member, tree.Function | tree.Const | tree.TypeAlias):
                    raise CompileError("a trait or an impl holds only `fn`, `const` and `type`", member.span)
                definition.members[member.name] = _define(member, module, definition)
    _refuse_repeats(names)
    if is_abstract(item) and not (owner and isinstance(owner.item, tree.Trait)):
        raise CompileError(f"`{item.name}` needs a definition", item.span)
    _check_attributes(item, module)
    return definition


def is_abstract(item: tree.Item) -> bool:
    match item:
        case tree.Function(body=None) | tree.Const(value=None) | tree.TypeAlias(type=None):
            return True
    return False


def _check_attributes(item: tree.Item, module: Module) -> None:
    allowed = _IGNORED_ATTRIBUTES | ({"fast_math"} if isinstance(item, tree.Function) else set())
    allowed |= {"primitive", "scoped", "wraps"} if module.is_library else set()
    kernel_only = {"launch", "require"}
    for attribute in item.attributes:
        if attribute.name in kernel_only and not (isinstance(item, tree.Function) and item.is_kernel):
            raise CompileError(f"`#[{attribute.name}]` belongs on a `kernel fn`", attribute.span)
        if attribute.name not in allowed | kernel_only:
            hint = did_you_mean(attribute.name, (allowed | kernel_only) - _IGNORED_ATTRIBUTES)
            raise CompileError(f"`#[{attribute.name}]` is not an attribute of this item", attribute.span, hint)
