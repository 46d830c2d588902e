"""Reads the report that a kernel wrote: prints its lines, and raises its fault."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cubec.compiler import abi, arithmetic, types
from cubec.compiler.errors import KernelError


def show(type_: types.Type, value: Any) -> str:
    """A scalar or a line, as `print` writes it on every device."""
    if isinstance(type_, types.Line):
        return f"[{', '.join(show(type_.element, lane) for lane in value)}]"
    scalar = types.scalar_of(type_)
    if scalar.is_float:
        return repr(float(value)) if scalar is types.F64 else str(np.float32(value))
    return str(bool(value)).lower() if scalar is types.BOOL else str(int(value))


def line(texts: Sequence[str], shown: Sequence[str]) -> str:
    return "".join(text + value for text, value in zip(texts, [*shown, ""], strict=True)) + "\n"


def culprit(number: int, has_blocks: bool) -> str:
    return f"{'block' if has_blocks else 'unit'} {number}"


def failed_assertion(message: str, where: str) -> str:
    return f"assertion failed in {where}: {message}"


def wrapped(problem: str, where: str) -> str:
    return f"in {where}, {problem}"


def out_of_range(container: str, axis: str, index: int, length: int, where: str) -> str:
    return f"index {index}{axis} is out of range for `{container}`, of length {length}, in {where}"


def _value(type_: types.Type, words: Iterator[int]) -> Any:
    if isinstance(type_, types.Line):
        return [_value(type_.element, words) for _ in range(type_.lanes)]
    scalar = types.scalar_of(type_)
    bits = next(words) | (next(words) << 32 if scalar.bits == 64 else 0)
    return arithmetic.from_bits(scalar, bits)


def deliver(header: Sequence[int], prints: Sequence[int], sites: Sequence[abi.Site], has_blocks: bool) -> None:
    words, lines = iter(prints), []
    # A print that did not fit left zeros.
    while mark := next(words, 0):
        site = sites[mark - 1]
        lines.append(line(site.texts, [show(type_, _value(type_, words)) for type_ in site.values]))
    sys.stdout.write("".join(lines))
    sys.stdout.flush()
    if header[abi.REPORT_USED] > abi.REPORT_WORDS - abi.REPORT_PRINTS:
        print(
            f"cubec: a launch prints at most {abi.REPORT_WORDS * 4 >> 20} MiB of values; the rest is left out",
            file=sys.stderr,
        )
    if mark := header[abi.REPORT_FAULT]:
        site, details = sites[mark - 1], iter(header[abi.REPORT_FAULT + 1 :])
        unit, index, length = (_value(types.U64, details) for _ in range(3))
        where = culprit(unit, has_blocks)
        if site.kind == "assert":
            raise KernelError(failed_assertion(site.texts[0], where), site.span)
        if site.kind == "wrap":
            raise KernelError(wrapped(site.texts[0], where), site.span, site.texts[1])
        index = arithmetic.wrap(types.scalar_of(site.values[0]), index)
        raise KernelError(out_of_range(site.texts[0], site.texts[1], index, length, where), site.span)
