"""Loads programs from an editor's text, saved or not."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cubec.compiler import limits, types
from cubec.compiler.check import impls
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.modules import LIBRARY, Files, Module, Program
from cubec.compiler.errors import CompileError, LocatedError, Source, Span
from cubec.compiler.samples.search import INTERACTIVE_SECONDS, Problem, check_program
from cubec.compiler.syntax import parser, tree
from cubec.editor.recovery import parse_leniently

_MOST_LEFT_OUT = 64


def normalised(text: str) -> str:
    """As the compiler reads a file, but a BOM becomes a space as long in each encoding, so that columns stay."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return "\N{EM SPACE}" + text[1:] if text.startswith("\ufeff") else text


def path_of(source: Source) -> Path:
    return (LIBRARY.parent / source.name if source.in_library else Path(source.name)).resolve()


@functools.lru_cache(maxsize=256)
def _parsed(name: str, text: str, in_library: bool, lenient: bool) -> tuple[tree.Item, ...]:
    return (parse_leniently if lenient else parser.parse)(Source(name, text, in_library))


class Documents(Files):
    """The open files' text by their resolved paths, before the disk."""

    def __init__(self, texts: Mapping[Path, str]) -> None:
        self.texts = texts
        # Every file that was looked for, found or not.
        self.wanted: set[Path] = set()

    def has(self, path: Path) -> bool:
        self.wanted.add(self.identity(path))
        return self.identity(path) in self.texts or super().has(path)

    def read(self, path: Path) -> Source:
        text = self.texts.get(self.identity(path))
        return super().read(path) if text is None else Source(str(path), text)

    def problems(self, path: Path) -> list[Problem]:
        def parse(source: Source) -> tuple[tree.Item, ...]:
            return _parsed(source.name, source.text, source.in_library, False)

        try:
            with limits.deep_recursion():
                if _library_name(path):
                    # It is checked where it is used, and may do what a user's file may not.
                    parse(self.read(path))
                    return []
                return check_program(Program(self.read(path), path.parent, parse, path, self), INTERACTIVE_SECONDS)
        except LocatedError as error:
            return [Problem(error)]

    def items(self, source: Source) -> tuple[tree.Item, ...]:
        """A file of the library comes from the disk, so here it gets its unsaved text."""
        return _parsed(source.name, self.texts.get(path_of(source), source.text), source.in_library, True)

    def load_leniently(self, path: Path) -> tuple[Program, Module] | None:
        """The file as a module, without the items that keep it from loading."""
        loaded: dict[str, list[tree.Item]] = {}

        def parse(source: Source) -> tuple[tree.Item, ...]:
            return tuple(loaded.setdefault(source.name, list(self.items(source))))

        library = _library_name(path)
        for _ in range(_MOST_LEFT_OUT):
            try:
                root = Source("", "") if library else self.read(path)
                program = Program(root, path.parent, parse, None if library else path, self)
                module = program.library(library) if library else program.root
                # One impl of something unknown would fail every search for a method.
                impls.member_names(TypeChecker(program), types.UNIT, Span(module.source, 0, 0))
                return program, module
            except CompileError as error:
                if not _leave_out(loaded.get(error.file, []), error.span):
                    break
        return None

    def beside(self, folder: Path) -> Iterator[Path]:
        """The .cube files in a folder, and the folders there that hold some."""
        yield from (path for path in self.texts if path.parent == folder.resolve() and path.suffix == ".cube")
        with suppress(OSError):
            for path in sorted(folder.iterdir()):
                if path.suffix == ".cube" or any(path.glob("*.cube")):
                    yield path


def _library_name(path: Path) -> str | None:
    file, folder = path.resolve(), LIBRARY.resolve()
    is_inside = file.is_relative_to(folder) and file.suffix == ".cube" and file.is_file()
    return "::".join(file.relative_to(folder).with_suffix("").parts) if is_inside else None


def _leave_out(items: list[tree.Item], mistake: Span) -> bool:
    """Removes the item that holds the mistake, if there is one. A `use` loses only its wrong name."""
    starts = {item: min([item.span.start, *(each.span.start for each in item.attributes)]) for item in items}
    if not (holders := [item for item in items if starts[item] <= mistake.start]):
        return False
    item = holders[-1]
    imports = item.imports if isinstance(item, tree.Use) else ()
    wrong = [each for each in imports if any(segment.span.end == mistake.end for segment in each.path)]
    if isinstance(item, tree.Use) and wrong:
        items[items.index(item)] = replace(item, imports=tuple(each for each in imports if each is not wrong[-1]))
    else:
        items.remove(item)
    return True
