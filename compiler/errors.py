"""The public errors, and the source positions that diagnostics point at."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

_EXCERPT_WIDTH = 160
IN_LIBRARY = "found here in the library"
_MOST_NOTES = 12


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    name: str
    text: str
    in_library: bool = False


class Span(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def in_library(self) -> bool:
        return self.source.in_library

    def to(self, last: Span) -> Span:
        return Span(self.source, self.start, last.end)

    def __repr__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class Error(Exception):
    """Any failure that cubec reports."""


class LaunchError(Error):
    """A launch was refused. Nothing ran and nothing changed."""


class UnsupportedError(Error):
    """The kernel needs something that the device or target lacks."""


class DeviceError(Error):
    """A device is absent, is out of memory, or its driver failed."""


class LocatedError(Error):
    """An error that points into a source file. `notes` add other places, such as the calls that led there."""

    def __init__(self, message: str, span: Span, help: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.help = help
        self.notes: list[tuple[str, Span]] = []

    @property
    def file(self) -> str:
        return self.span.source.name

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.column

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.span, self.help), self.__dict__

    def __str__(self) -> str:
        half = _MOST_NOTES // 2
        notes = self.notes if len(self.notes) <= _MOST_NOTES else self.notes[:half] + self.notes[-half:]
        margin = " " * max(len(str(span.line)) for span in [self.span, *(span for _, span in notes)])
        lines = [f"error: {printable(self.message)}", *_excerpt(self.span, margin)]
        if self.help:
            lines.append(f"{margin} = help: {printable(self.help)}")
        for position, (note, span) in enumerate(notes):
            if position == half and len(notes) < len(self.notes):
                lines.append(f"note: {len(self.notes) - len(notes)} more are left out here")
            lines += [f"note: {printable(note)}", *_excerpt(span, margin)]
        return "\n".join(lines)


class CompileError(LocatedError):
    """A mistake in a .cube file."""


class KernelError(LocatedError):
    """A fault found while a kernel ran."""


class UnsupportedConstructError(LocatedError, UnsupportedError):
    """A line of a kernel that needs something that the target lacks."""


def blame_caller(error: LocatedError, call: Span) -> None:
    """Moves an error that arose inside the library to the user's line that called it."""
    if not call.in_library and error.span.in_library:
        error.notes.insert(0, (IN_LIBRARY, error.span))
        error.span = call
    elif not call.in_library:
        error.notes.append(("needed by this call", call))


def keep_out_of_library(error: LocatedError, use: Span) -> None:
    """Like `blame_caller`, for a use that is no call and so adds no note of its own."""
    if error.span.in_library:
        blame_caller(error, use)


def did_you_mean(name: str, candidates: Iterable[str]) -> str | None:
    known = sorted(set(candidates))
    close = [other for other in known if other.lower() == name.lower()] or difflib.get_close_matches(name, known, 1)
    return f"did you mean `{close[0]}`?" if close else None


def advice_for(name: object, known: Collection[str], lead: str = "use one of") -> str:
    """The nearest of the known names, or else all of them."""
    return (isinstance(name, str) and did_you_mean(name, known)) or f"{lead} {', '.join(known) or 'none'}"


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Says what the system refused, as in "cannot read x.npy: Permission denied"."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {action}: {error.strerror or error}") from None


def brief(span: Span) -> str:
    """Its text on one short line, to quote in a message."""
    text = " ".join(span.text.split())
    return text if len(text) <= 40 else text[:37] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _excerpt(span: Span, margin: str) -> list[str]:
    text = span.source.text
    first = max(span.start - span.column + 1, span.start - _EXCERPT_WIDTH)
    last = text.find("\n", span.start)
    last = min(len(text) if last < 0 else last, span.start + _EXCERPT_WIDTH)
    before, marked = printable(text[first : span.start]), printable(text[span.start : min(span.end, last)])
    return [
        f"{margin}--> {span!r}",
        f"{margin} |",
        f"{span.line:>{len(margin)}} | {printable(text[first:last])}".rstrip(),
        f"{margin} | {' ' * _width(before)}{'^' * max(_width(marked), 1)}",
    ]


def printable(text: str) -> str:
    """A control character could steer a terminal, and is not allowed in XML."""
    return "".join("    " if letter == "\t" else letter if letter.isprintable() else " " for letter in text)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)
