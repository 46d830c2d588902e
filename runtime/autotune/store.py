"""Tuning results on disk: one JSON file for each, so that processes never write over each other's.

An export has the same form with any number of results. A damaged file counts as absent. A shared folder is safe
here, unlike for kernels: a result only ranks the caller's own candidates, whose checks the private cache keeps.
"""

from __future__ import annotations

import functools
import hashlib
import json
import operator
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cubec.compiler.errors import Error, trying_to
from cubec.runtime import parameters
from cubec.runtime.autotune import settings
from cubec.runtime.autotune.keys import Subject
from cubec.runtime.storage import cache, outputs, private

FORMAT, VERSION = "cubec tuning", 1
TIMED, DIFFERS, REFUSED, UNTRIED = OUTCOMES = "timed", "differs", "refused", "untried"
Candidate = Mapping[str, int | bool | str]


class Trial(NamedTuple):
    """What became of one candidate."""

    candidate: Candidate
    outcome: str
    # For one launch. None unless it was timed against another.
    seconds: float | None = None
    reason: str = ""


class Result(NamedTuple):
    name: str
    device: str
    toolchain: str
    key: tuple[str | int, ...]
    # The choice comes first, and then the others in order of merit.
    trials: tuple[Trial, ...]

    @property
    def subject(self) -> Subject:
        return Subject(self.name, self.device, self.toolchain, self.key)

    @property
    def choice(self) -> Candidate:
        return self.trials[0].candidate


# Also holds what the disk would not take, so that it is measured only once in a process.
_in_memory: dict[Path, Result] = {}


def spelled(value: Any) -> str:
    """Equal for equal candidates. Unlike Python, it tells 1 from True."""
    return _SPELLING.encode(value)


def as_stored(value: Any) -> Any:
    """As it reads back from a file."""
    return json.loads(json.dumps(value, default=_plain))


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else operator.index(value)


_SPELLING = json.JSONEncoder(sort_keys=True, default=_plain)


def described(candidate: Candidate) -> str:
    return " ".join(f"{name}={value}" for name, value in candidate.items()) or "the defaults"


def digest(value: Any) -> str:
    return hashlib.sha256(spelled(value).encode()).hexdigest()


def folder() -> Path:
    return cache.folder() / f"tuning-{VERSION}"


def _path(subject: Subject) -> Path:
    return _path_in(folder(), spelled(subject))


@functools.lru_cache(maxsize=1024)
def _path_in(folder: Path, subject: str) -> Path:
    return folder / f"{hashlib.sha256(subject.encode()).hexdigest()}.json"


def _files() -> list[Path]:
    with suppress(OSError):
        return list(folder().glob("[0-9a-f]" * 64 + ".json"))
    return []


def encode(results: Iterable[Result]) -> str:
    entries = [{**each._asdict(), "trials": [trial._asdict() for trial in each.trials]} for each in results]
    entries = [{**entry, "checksum": digest(entry)} for entry in entries]
    return json.dumps({"format": FORMAT, "version": VERSION, "results": entries}, indent=1) + "\n"


def _decode_entry(entry: Any) -> Result:
    if entry.pop("checksum") != digest(entry):
        raise ValueError
    result = Result(**{**entry, "key": tuple(entry["key"]), "trials": tuple(Trial(**each) for each in entry["trials"])})
    has_texts = all(isinstance(each, str) for each in (*result[:3], *(trial.reason for trial in result.trials)))
    has_trials = all(isinstance(trial.candidate, dict) and trial.outcome in OUTCOMES for trial in result.trials)
    has_times = all(trial.seconds is None or 0 <= trial.seconds < 1e300 for trial in result.trials)
    if not (has_texts and has_trials and has_times and result.trials[0].outcome == TIMED):
        raise ValueError
    return result


def _read(path: Path) -> list[Result]:
    with trying_to(f"read {path}"):
        contents = path.read_bytes()
    try:
        document = json.loads(contents)
        if document["format"] != FORMAT:
            raise ValueError
        if document["version"] != VERSION:
            raise Error(f"{path} has version {document['version']!r} of the format, and this cubec reads {VERSION}")
        return [_decode_entry(entry) for entry in document["results"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error(f"{path} is damaged, or is not a file of tuning results") from None


def _is_export(path: Path) -> bool:
    """Whether it holds results, and nothing that a person has added."""
    try:
        return bool(json.loads(encode(_read(path))) == json.loads(path.read_bytes()))
    except Error:
        return False


def _stored_at(path: Path) -> Result | None:
    if path not in _in_memory:
        with suppress(Error):
            _in_memory.update((path, each) for each in _read(path) if _path(each.subject) == path)
    return _in_memory.get(path)


def _save(result: Result) -> None:
    private.write_anywhere(_path(result.subject), encode([result]).encode())


def find(subject: Subject) -> Result | None:
    return _stored_at(_path(subject))


def keep(result: Result) -> None:
    with suppress(OSError):
        _save(result)
    _in_memory[_path(result.subject)] = result
    settings.note_change()


def _by_path(name: str | None) -> dict[Path, Result]:
    if not isinstance(name, str | None):
        raise parameters.refusal("name", "the name of a kernel or an operation", name)
    paths = {*_files(), *(path for path in list(_in_memory) if path.parent == folder())}
    return {path: result for path in paths if (result := _stored_at(path)) and name in (None, result.name)}


def results(name: str | None = None) -> list[Result]:
    """The stored results: all, or those of one kernel or operation."""

    def order(result: Result) -> tuple[Any, ...]:
        return *result[:3], [(0, part) if isinstance(part, int) else (1, str(part)) for part in result.key]

    return sorted(_by_path(name).values(), key=order)


def export_results(path: str | os.PathLike[str], name: str | None = None, *, force: bool = False) -> int:
    """Writes the stored results to one file, and counts them. Without `force`, it replaces only an earlier export."""
    file, found = parameters.path("path", path), results(name)
    force = parameters.flag("force", force)
    if not os.path.isdir(file.parent):
        raise Error(f"cannot write {file}: there is no folder {file.parent}")
    contents, override = encode(found).encode(), "--force, or `force=True` in Python"
    outputs.write_all({file: outputs.Output(lambda draft: draft.write(contents), _is_export, override)}, force)
    return len(found)


def import_results(path: str | os.PathLike[str]) -> int:
    """Stores a file's results in place of any for the same keys, and counts them. A damaged file changes nothing."""
    found = _read(parameters.path("path", path))
    try:
        with trying_to(f"write into {folder()}"):
            for result in found:
                _save(result)
                _in_memory[_path(result.subject)] = result
    finally:
        settings.note_change()
    return len(found)


def clear(name: str | None = None) -> int:
    """Removes all results or those of one name, and counts them. Nothing else in the folder is touched."""
    found = _by_path(name)
    try:
        for path in {*found, *(_files() if name is None else ())}:
            _in_memory.pop(path, None)
            with trying_to(f"remove {path}"), suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
    finally:
        settings.note_change()
    return len(found)
