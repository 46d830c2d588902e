"""The one way that cubec writes a user's files: all of them or none, and never over the user's own work."""

from __future__ import annotations

import itertools
import os
import secrets
import signal
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cubec.compiler.errors import Error, trying_to

# Held while drafts exist. Whoever ends the process without unwinding takes it first.
WRITING = threading.Lock()
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# With the rest of a draft's name, this many letters fit the 255 bytes of a file name.
_DRAFT_LETTERS = 56


class Output(NamedTuple):
    # Is given a new file, which can also be read.
    write: Callable[[BinaryIO], object]
    # Whether the file that is in the way is one that cubec wrote, with no changes since.
    may_replace: Callable[[Path], bool]
    # How the user says to replace any other.
    override: str = "--force"


def write_all(outputs: Mapping[Path, Output], force: bool = False, sources: Iterable[Path] = ()) -> None:
    """No file is replaced until every one is complete, so a refusal, a full disk or a signal changes nothing.

    A file that is replaced keeps its permissions, and a link leads to the new contents. `force` also replaces files
    that are not cubec's, but never one of `sources`.
    """
    targets = check(outputs, force, sources)
    with WRITING, _signals_held() as stop_if_signalled, ExitStack() as undo:
        drafts = {}
        for path, output in outputs.items():
            with trying_to(f"write {path}"):
                _make_folder(path.parent, undo)
                drafts[path] = _draft(targets[path], output, undo)
            stop_if_signalled()
        for path, draft in drafts.items():
            with trying_to(f"write {path}"):
                draft.replace(targets[path])
        undo.pop_all()


def check(outputs: Mapping[Path, Output], force: bool = False, sources: Iterable[Path] = ()) -> dict[Path, Path]:
    """Raises what `write_all` would refuse, before long work starts. Gives the file that each path leads to."""
    paths, sources = dict[Path, Path](), list(sources)
    for path, output in outputs.items():
        with trying_to(f"write {path}"):
            _require_folder(path.parent)
            target = Path(os.path.realpath(path))
            if (other := paths.setdefault(target, path)) != path:
                raise Error(f"cannot write both {other} and {path}: they lead to the same file")
            with suppress(FileNotFoundError):
                _require_replaceable(path, output, force, sources)
    return {path: target for target, path in paths.items()}


def _require_folder(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each) or each == each.parent)
    if not nearest.is_dir():
        raise Error(f"cannot write into {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"cannot write into {folder}: {nearest} is not writable")


def _require_replaceable(path: Path, output: Output, force: bool, sources: list[Path]) -> None:
    # Not every part of `new/../k.cu` exists yet, but its file may.
    found = path if path.exists() else Path(os.path.realpath(path))
    status = found.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Error(f"cannot write {path}: it is {'a folder' if found.is_dir() else 'not a regular file'}")
    if any(source.exists() and found.samefile(source) for source in sources):
        raise Error(f"cannot write {path}: it is an input of this command")
    if not os.access(found, os.W_OK):
        raise Error(f"cannot write {path}: it is read-only")
    if status.st_size and not force and not output.may_replace(found):
        raise Error(
            f"{path} was not written by cubec, or has been changed since, so nothing was written; "
            f"choose another place, or replace it with {output.override}"
        )


def _make_folder(folder: Path, undo: ExitStack) -> None:
    missing = itertools.takewhile(lambda each: not each.exists(), (folder, *folder.parents))
    for each in reversed(list(missing)):
        with suppress(FileExistsError):
            each.mkdir()
            undo.callback(_quietly, each.rmdir)


def _draft(target: Path, output: Output, undo: ExitStack) -> Path:
    draft = target.with_name(f".{target.name[:_DRAFT_LETTERS]}.{secrets.token_hex(4)}")
    earlier = target.stat() if target.exists() else None
    with open(draft, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600 if earlier else 0o666)) as file:
        undo.callback(_quietly, draft.unlink)
        if earlier:
            if hasattr(os, "fchown"):
                # Only the superuser may keep another's ownership, but a member may keep the group.
                _quietly(lambda: os.fchown(file.fileno(), -1, earlier.st_gid))
                _quietly(lambda: os.fchown(file.fileno(), earlier.st_uid, -1))
            draft.chmod(stat.S_IMODE(earlier.st_mode))
        output.write(file)
        file.flush()
        os.fsync(file.fileno())
    return draft


def _quietly(action: Callable[[], object]) -> None:
    with suppress(OSError):
        action()


@contextmanager
def _signals_held() -> Iterator[Callable[[], None]]:
    """Delivers signals only at the end. Gives a function that raises if one has come that will end the program."""
    # Only the main thread may set a handler, and None is one that Python could not put back.
    numbers = _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {each: handler for each in numbers if (handler := signal.getsignal(each)) not in (None, signal.SIG_IGN)}
    held: list[int] = []

    def stop_if_signalled() -> None:
        if any(earlier[number] in (signal.SIG_DFL, signal.default_int_handler) for number in held):
            raise Error("interrupted, so nothing was written")

    try:
        for number in earlier:
            signal.signal(number, lambda number, _: held.append(number))
        yield stop_if_signalled
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
