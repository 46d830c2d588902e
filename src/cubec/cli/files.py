"""Reads a command's source file, and writes its results."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import BinaryIO

from cubec.cli.failure import UsageError
from cubec.compiler.check.modules import Program, read_source
from cubec.compiler.errors import Error, did_you_mean
from cubec.runtime.module import load_program


def load(file: Path) -> Program:
    return load_program(read_source(file), file.parent, file)


def require_kernel(program: Program, name: str) -> None:
    if name not in program.kernels:
        advice = did_you_mean(name, program.kernels) or f"it has {', '.join(program.kernels) or 'none'}"
        raise UsageError(f"{program.root.source.name} has no kernel `{name}`; {advice}")


def refuse_file_name(folder: Path | None, suffixes: Collection[str]) -> None:
    if folder and folder.suffix[1:] in suffixes and not folder.is_dir():
        raise UsageError(f"-o takes a folder, and {folder} looks like a file; the results are named for you")


def require_folder(folder: Path) -> None:
    """Fails early, and without making anything, if results could not go there."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists() or each == each.parent)
    if not nearest.is_dir():
        raise Error(f"cannot write into {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"cannot write into {folder}: {nearest} is not writable")


def write_all(folder: Path, writers: Mapping[str, Callable[[BinaryIO], object]]) -> None:
    """No file is replaced until every one is complete, so a full disk or an interruption loses nothing.

    A file that is replaced keeps its permissions, and a link leads to the new contents.
    """
    require_folder(folder)
    for path in (folder / name for name in writers):
        if path.exists() and not path.is_file():
            raise Error(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
        if path.exists() and not os.access(path, os.W_OK):
            raise Error(f"cannot write {path}: it is read-only")
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: Path(os.path.realpath(folder / name)) for name in writers}
    drafts = {name: path.with_name(f".{path.name}.{secrets.token_hex(4)}") for name, path in paths.items()}
    try:
        for name, write in writers.items():
            try:
                with drafts[name].open("xb") as file:
                    if paths[name].exists():
                        shutil.copymode(paths[name], drafts[name])
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise Error(f"cannot write {folder / name}: {error.strerror or error}") from None
        for name, draft in drafts.items():
            draft.replace(paths[name])
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def text_writer(text: str) -> Callable[[BinaryIO], object]:
    return lambda file: file.write(text.encode())
