"""Loads a file with everything that it imports, and finds items by name."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cubec.compiler.errors import CompileError, Error, Source, Span, did_you_mean
from cubec.compiler.syntax import tree

Parser = Callable[[Source], tuple[tree.Item, ...]]

LIBRARY = Path(__file__).parents[2] / "library" / "std"
# Names that need no `use`, and the `std` module of each. A module is loaded only when one is named.
PRELUDE = {"Option": "option"}


@dataclass(eq=False, repr=False)
class Definition:
    item: tree.Item
    module: Module
    owner: Definition | None = None
    members: dict[str, Definition] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.item.name

    @property
    def qualified_name(self) -> str:
        return f"{self.module.name}::{self.name}"


@dataclass(eq=False, repr=False)
class Module:
    name: str
    source: Source
    folder: Path
    definitions: dict[str, Definition] = field(default_factory=dict)
    imports: dict[str, tuple[tree.Import, bool]] = field(default_factory=dict)
    globs: list[tuple[tree.Import, bool]] = field(default_factory=list)


def read_source(path: Path) -> Source:
    try:
        # Bytes that are not UTF-8 do no harm in a comment, and are a syntax error anywhere else.
        return Source(str(path), path.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


class Program:
    def __init__(self, source: Source, folder: Path, parse: Parser, path: Path | None = None) -> None:
        self.parse = parse
        self.impls: list[Definition] = []
        self._modules: dict[Path | None, Module] = {}
        self._unchecked: list[Module] = []
        self.root = self._add("crate", source, folder, path)
        self._check_imports()
        texts = [(module.name, module.source.name, module.source.text) for module in self.user_modules]
        self.digest = hashlib.sha256(ascii(texts).encode()).hexdigest()

    @property
    def modules(self) -> list[Module]:
        return list(self._modules.values())

    @property
    def user_modules(self) -> list[Module]:
        return [module for module in self.modules if not module.name.startswith("std::")]

    @property
    def kernels(self) -> dict[str, Definition]:
        """Those of the root file, its own and imported."""
        found = {name: self.find(self.root, name, prelude=False) for name in self.names(self.root)}
        return {
            name: entry
            for name, entry in found.items()
            if isinstance(entry, Definition) and isinstance(entry.item, tree.Function) and entry.item.is_kernel
        }

    def find(self, module: Module, name: str, prelude: bool = True) -> Definition | Module | None:
        """What a bare name means inside a module."""
        entry = self._find(module, name, False, frozenset())
        if entry is None and prelude and name in PRELUDE:
            return self.library(PRELUDE[name]).definitions[name]
        return entry

    def exported(self, module: Module, name: tree.Segment) -> Definition | Module:
        return self._exported(module, name, frozenset())

    def names(self, module: Module) -> list[str]:
        names = [*module.definitions, *module.imports]
        for glob, _ in module.globs:
            source = self._module_at(module, glob.path[:-1], glob.path[-1].span)
            names += [name for name, entry in source.definitions.items() if entry.item.public]
            names += [name for name, (_, public) in source.imports.items() if public]
        return names

    def library(self, name: str) -> Module:
        module = self._load(f"std::{name}", LIBRARY / f"{name}.cube", None)
        self._check_imports()
        return module

    def library_at(self, segment: tree.Segment) -> Module:
        self._module_at(self.root, (segment._replace(name="std"), segment), segment.span)
        return self.library(segment.name)

    def _add(self, name: str, source: Source, folder: Path, path: Path | None) -> Module:
        module = Module(name, source, folder)
        impls = []
        for item in self.parse(source):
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
                if item.name in module.definitions or item.name in module.imports:
                    _refuse_twice(item.name, item.span, [item.name])
                module.definitions[item.name] = _define(item, module, None)
        self.impls += impls
        self._modules[path and path.resolve()] = module
        self._unchecked.append(module)
        return module

    def _load(self, name: str, path: Path, wanted_at: Span | None) -> Module:
        if module := self._modules.get(path.resolve()):
            return module
        try:
            source = read_source(path)
        except Error as error:
            raise (CompileError(str(error), wanted_at) if wanted_at else error) from None
        if name.startswith("std::"):
            source = Source("/".join(name.split("::")) + ".cube", source.text)
        return self._add(name, source, path.parent, path)

    def _check_imports(self) -> None:
        while self._unchecked:
            module = self._unchecked.pop()
            for name in module.imports:
                self._find(module, name, False, frozenset())
            self.names(module)

    def _find(
        self, module: Module, name: str, public_only: bool, visited: frozenset[tuple[Module, str]]
    ) -> Definition | Module | None:
        if definition := module.definitions.get(name):
            return definition if definition.item.public or not public_only else None
        if (module, name) in visited:
            return None
        visited |= {(module, name)}
        if name in module.imports:
            entry, public = module.imports[name]
            return self._imported(module, entry.path, visited) if public or not public_only else None
        for glob, public in module.globs:
            source = self._module_at(module, glob.path[:-1], glob.path[-1].span)
            if (public or not public_only) and (found := self._find(source, name, True, visited)):
                return found
        return None

    def _imported(
        self, module: Module, path: tuple[tree.Segment, ...], visited: frozenset[tuple[Module, str]]
    ) -> Definition | Module:
        *parents, last = path
        if last.name == "self" and parents:
            return self._module_at(module, tuple(parents), last.span)
        if not parents or not _is_file(_file(module, parents)):
            folder_exists = not parents or _file(module, path).parent.is_dir()
            return self._module_at(module, path if folder_exists else tuple(parents), last.span)
        parent = self._module_at(module, tuple(parents), last.span)
        if last.name not in parent.definitions and last.name not in parent.imports and _is_file(_file(module, path)):
            return self._module_at(module, path, last.span)
        return self._exported(parent, last, visited)

    def _exported(
        self, module: Module, name: tree.Segment, visited: frozenset[tuple[Module, str]]
    ) -> Definition | Module:
        if found := self._find(module, name.name, True, visited):
            return found
        if name.name in module.definitions:
            raise CompileError(f"`{name.name}` is private to {module.source.name}", name.span, "declare it `pub`")
        hint = did_you_mean(name.name, set(self.names(module)) - {name.name})
        raise CompileError(f"{module.source.name} exports no `{name.name}`", name.span, hint)

    def _module_at(self, importer: Module, path: tuple[tree.Segment, ...], span: Span) -> Module:
        if not path:
            raise CompileError("`*` needs a module before it", span)
        file = _file(importer, path)
        name = "::".join(segment.name for segment in path)
        if not _is_file(file):
            hint = did_you_mean(file.stem, (other.stem for other in file.parent.glob("*.cube")))
            place = f"module `{name}`" if path[0].name == "std" else f"file {file}"
            raise CompileError(f"there is no {place}", path[0].span.to(path[-1].span), hint)
        return self._load(name if path[0].name == "std" else f"{importer.name}/{name}", file, path[-1].span)


def _file(importer: Module, path: Iterable[tree.Segment]) -> Path:
    names = [".." if segment.name == "super" else segment.name for segment in path]
    stem = LIBRARY.joinpath(*names[1:]) if names[0] == "std" else importer.folder.joinpath(*names)
    return Path(f"{stem}.cube")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False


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
        case tree.Struct():
            _refuse_repeats(name[:2] for name in item.fields.names)
        case tree.Enum():
            if not item.variants:
                raise CompileError("an enum needs at least one variant", item.span)
            _refuse_repeats(variant[:2] for variant in item.variants)
            for variant in item.variants:
                _refuse_repeats(name[:2] for name in variant.fields.names)
        case tree.Trait() | tree.Impl():
            _refuse_repeats((member.name, member.span) for member in item.members)
            for member in item.members:
                if not isinstance(member, tree.Function | tree.Const | tree.TypeAlias):
                    raise CompileError("a trait or an impl holds only `fn`, `const` and `type`", member.span)
                definition.members[member.name] = _define(member, module, definition)
    _refuse_repeats(names)
    if is_abstract(item) and not (owner and isinstance(owner.item, tree.Trait)):
        raise CompileError(f"`{item.name}` needs a definition", item.span)
    _check_attributes(item)
    return definition


def is_abstract(item: tree.Item) -> bool:
    match item:
        case tree.Function(body=None) | tree.Const(value=None) | tree.TypeAlias(type=None):
            return True
    return False


def _check_attributes(item: tree.Item) -> None:
    # `derive` and `inline` are habits from Rust that ask for what already holds here.
    allowed = {"fast_math", "inline"} if isinstance(item, tree.Function) else {"derive"}
    kernel_only = {"launch", "require"}
    for attribute in item.attributes:
        if attribute.name in kernel_only and not (isinstance(item, tree.Function) and item.is_kernel):
            raise CompileError(f"`#[{attribute.name}]` belongs on a `kernel fn`", attribute.span)
        if attribute.name not in allowed | kernel_only:
            hint = did_you_mean(attribute.name, (allowed | kernel_only) - {"derive", "inline"})
            raise CompileError(f"`#[{attribute.name}]` is not an attribute of this item", attribute.span, hint)
