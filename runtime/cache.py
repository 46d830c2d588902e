"""The disk cache. It is only ever a shortcut: an entry that cannot be read or written is built again."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs

from cubec.compiler.errors import Error

Entry = TypeVar("Entry")

DEFAULT_MEGABYTES = 512
_SUFFIX, _UNFINISHED = ".entry", ".unfinished"
_DIGEST_BYTES = 32
# Entries are spread over this many folders, each with its share of the limit, so a write scans only one of them.
_SHARDS = 16
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    return Path(os.environ.get("CUBEC_CACHE_DIR") or platformdirs.user_cache_dir("cubec")).expanduser()


def limit_bytes() -> int:
    written = os.environ.get("CUBEC_CACHE_MEGABYTES") or str(DEFAULT_MEGABYTES)
    try:
        return max(int(float(written) * 2**20), 0)
    except (ValueError, OverflowError):
        raise Error(f"CUBEC_CACHE_MEGABYTES must be a number, not {written!r}") from None


@functools.cache
def compiler_digest() -> str:
    return hashlib.sha256((sys.version + files_digest()).encode()).hexdigest()


@functools.cache
def files_digest() -> str:
    """Changes with any file that shapes what the compiler makes."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for part in "compiler", "grammar", "library", "templates":
        for path in sorted((package / part).rglob("*.*")):
            if path.suffix != ".pyc":
                digest.update(f"{path.relative_to(package).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def remember(key: tuple[str, ...], build: Callable[[], Entry]) -> Entry:
    """What `build` gives. The key must name everything that shapes it, apart from the compiler itself."""
    name = hashlib.sha256(ascii((compiler_digest(), key)).encode()).hexdigest()
    path = folder() / f"kernels-{int(name[:2], 16) % _SHARDS:02}" / (name + _SUFFIX)
    with suppress(OSError, RecursionError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(path)
            found: Entry = pickle.loads(stored[_DIGEST_BYTES:])
            return found
    entry, room = build(), limit_bytes() // _SHARDS
    with suppress(OSError, RecursionError):
        payload = pickle.dumps(entry)
        if _DIGEST_BYTES + len(payload) <= room:
            _write(path, _checksum(name, payload) + payload)
        _evict(path.parent, room)
    return entry


def remember_binary(source: str, toolchain: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """With line information, NVRTC and hiprtc write the current folder into the binary, to complete relative paths."""
    return remember((*toolchain, source, os.getcwd() if "#line " in source else ""), build)


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _write(path: Path, contents: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    handle, temporary = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _files(shard: Path) -> list[tuple[float, int, Path]]:
    """The time of last use, the size and the path of each file that the cache made."""
    files = []
    for path in shard.iterdir():
        if path.suffix in (_SUFFIX, _UNFINISHED):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
    return files


def _evict(shard: Path, room: int) -> None:
    for used, size, path in sorted(_files(shard), reverse=True):
        room -= size
        if room < 0 or (path.suffix == _UNFINISHED and time.time() - used > _ABANDONED_SECONDS):
            path.unlink(missing_ok=True)


def entries() -> list[tuple[int, Path]]:
    """The size and the path of every entry."""
    return [(size, path) for shard in folder().glob("kernels-[0-9][0-9]/") for _, size, path in _files(shard)]


def clear() -> None:
    """Removes the entries, and nothing else that is in the folder."""
    for _, path in entries():
        path.unlink(missing_ok=True)
