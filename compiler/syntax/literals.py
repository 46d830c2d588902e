"""Numbers and strings, from their tokens."""

import re
from fractions import Fraction

from cubec.compiler import types
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.syntax import tree

_INTEGER_SUFFIX = "[iu](?:8|16|32|64)|usize"
_RADIX = re.compile(rf"(0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)({_INTEGER_SUFFIX})?")
_DECIMAL = re.compile(rf"([0-9]+)(\.[0-9]*)?(?:[eE]([-+]?[0-9]{{1,4}}))?({_INTEGER_SUFFIX}|b?f16|f32|f64|e4m3|e5m2)?")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\", '"': '"', "'": "'"}
_MOST_DIGITS = 1200


def number(span: Span) -> tree.Number:
    text = span.text.replace("_", "")
    if len(text) > _MOST_DIGITS:
        raise CompileError(f"this number has more than {_MOST_DIGITS} digits", span)
    if radix := _RADIX.fullmatch(text):
        return tree.Number(span, int(radix[1], 0), radix[2])
    decimal = _DECIMAL.fullmatch(text)
    if not decimal:
        raise CompileError(f"`{span.text}` is not a number", span, "a suffix names a scalar type, as in `1.5f32`")
    whole, fraction, exponent, suffix = decimal.groups()
    if fraction is None and exponent is None:
        return tree.Number(span, int(whole), suffix)
    if suffix and not (suffix in types.SCALARS and types.SCALARS[suffix].is_float):
        raise CompileError(f"a number with a point or an exponent cannot be a `{suffix}`", span)
    return tree.Number(span, Fraction(f"{whole}{fraction or '.'}0e{exponent or 0}"), suffix)


def string(span: Span) -> tree.Literal:
    def unescape(escape: re.Match[str]) -> str:
        code = int(escape[1] or escape[2] or "-1", 16)
        if 0 <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
        if escape[3] in _ESCAPES:
            return _ESCAPES[escape[3]]
        raise CompileError(f"unknown escape `{escape[0]}`", span, "write `\\\\` for a backslash")

    if "\ufffd" in span.text:
        raise CompileError("this string has bytes that are not UTF-8", span, "save the file as UTF-8")
    return tree.Literal(
        span, re.sub(r"\\(?:u\{([0-9a-fA-F]{1,6})\}|x([0-7][0-9a-fA-F])|(.))", unescape, span.text[1:-1])
    )
