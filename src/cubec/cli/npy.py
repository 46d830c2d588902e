"""Reads .npy and .npz files, and writes .npy, including those of the floats that NumPy saves but cannot name."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import Error, advice_for, trying_to
from cubec.runtime.arrays import dtypes
from cubec.runtime.storage.outputs import Output

# `np.save` writes bf16 and e4m3 as opaque bytes, and e5m2 under a name that `np.load` refuses.
_OPAQUE = {"|V2": types.BF16, "|V1": types.E4M3}
_E5M2_HEADER, _BYTES_HEADER = b"{'descr': '<f1'", b"{'descr': '|u1'"
_HEADER_START = 32
# A header is a dictionary, and then blanks up to a line end.
_HEADER = re.compile(rb"\x93NUMPY.{4,6}\{[^\n]*\}([ \t]+)\n", re.DOTALL)
_LONGEST_HEADER, _CHUNK = 1 << 12, 1 << 20


def read(path: Path) -> np.ndarray[Any, Any]:
    with trying_to(f"read {path}"):
        return _parsed(path.read_bytes(), str(path))


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with trying_to(f"read {path}"):
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise Error(f"{path} is damaged or is not a .npz file; make one with `numpy.savez` ({error})") from None


def names_in(path: Path) -> list[str]:
    with _archive(path) as archive:
        return [each.removesuffix(".npy") for each in archive.namelist() if each.endswith(".npy")]


def read_member(path: Path, name: str) -> np.ndarray[Any, Any]:
    if name not in (names := names_in(path)):
        raise Error(f"{path} has no array `{name}`; {advice_for(name, names, 'it has')}; name one as {path}:NAME")
    with _archive(path) as archive:
        return _parsed(archive.read(f"{name}.npy"), f"{path}:{name}")


def _parsed(contents: bytes, path: str) -> np.ndarray[Any, Any]:
    if not contents.startswith(np.lib.format.MAGIC_PREFIX):
        raise Error(f"{path} is not a .npy file; make one with `numpy.save`")
    if is_e5m2 := _E5M2_HEADER in contents[:_HEADER_START]:
        contents = contents.replace(_E5M2_HEADER, _BYTES_HEADER, 1)
    try:
        array: np.ndarray[Any, Any] = np.load(io.BytesIO(contents), allow_pickle=False)
    except Exception as error:
        # NumPy lets through whatever parsing a damaged header raises.
        raise Error(f"{path} is damaged or does not hold numbers: {error}") from None
    scalar = types.E5M2 if is_e5m2 else None if array.dtype.names else _OPAQUE.get(array.dtype.str)
    return array.view(dtypes.to_numpy(scalar)) if scalar else array


def output(array: np.ndarray[Any, Any], started_from: Collection[Path]) -> Output:
    """It replaces an earlier result, or a file that the array was read from."""

    def write(file: BinaryIO) -> None:
        np.save(file, array)
        start, signature = _signature(file)
        file.seek(start)
        file.write(signature)

    return Output(write, lambda path: any(map(path.samefile, started_from)) or _is_result(path))


def _is_result(path: Path) -> bool:
    with path.open("rb") as file:
        start, signature = _signature(file)
        file.seek(start)
        return bool(signature) and file.read(len(signature)) == signature


def _signature(file: BinaryIO) -> tuple[int, bytes]:
    """Where the header's blanks start, and the blanks that mark this file as cubec's: a tab, and then its checksum.

    The format has no field for a checksum, and readers skip blanks, so each bit is written as a space or a tab.
    """
    file.seek(0)
    if not (header := _HEADER.match(file.read(_LONGEST_HEADER))):
        return 0, b""
    checksum = zlib.crc32(header[0][: header.start(1)])
    file.seek(header.end())
    while chunk := file.read(_CHUNK):
        checksum = zlib.crc32(chunk, checksum)
    blanks = f"1{checksum:032b}".replace("0", " ").replace("1", "\t")
    return header.start(1), blanks.encode()[: len(header[1])]
