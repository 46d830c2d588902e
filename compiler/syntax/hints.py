"""Hints for syntax errors that are right in another language."""

import re

from cubec.compiler.errors import Span

CONSTANT_SIZE = "a size is a constant: use `const`, or a parameter as in `comptime n: usize = x.shape(1)`"
_CONTEXT = 80
# Each is searched for in the text around the error, in which `§` marks where the parser stopped.
_HINTS = {
    r"\bprintln *§!": "there are no macros: write `print(...)`",
    r"\bassert_(eq|ne) *§!": "there are no macros: write `assert(a == b)`",
    r"\w§! *[(\[{]": "there are no macros: leave out the `!`",
    r"[=(,] *(move +)?§\|": "there are no closures: pass a struct that implements a trait",
    r"\+§\+|§\+\+": "to add one, write `+= 1`",
    r"§'\w+\b(?!')": "there are no lifetimes: leave it out",
    r"\bfor *\([^)]*§[^)]*;": "write `for i in 0..n`",
    r"\? *§[^;]*:": "write `if condition { a } else { b }`",
    r"\b(if|while) [^{]*§= ": "compare with `==`",
    r"§and\b": "write `&&`",
    r"§or\b": "write `||`",
    r"\bnot +§": "write `!`",
    r"\belif +§": "write `else if`",
    r"\b(int|float|double|auto|var|unsigned|bool|[iuf]\d+) +§\w+ *[=;\[]": "write `let name = value;`",
    r"§(def|void|function|__global__|__device__)\b": "a function starts with `fn` or `kernel fn`",
    r"# *§?(include|import)\b|§(import|from)\b": "import with `use`",
    r"^ *#(?!!? *\[)[^§]*§": "a comment starts with `//`",
    r"§static\b": "write `const`",
    r"\bmod +\w+ *§\{": "a module is a file: move these items to one, and import them with `use`",
    r"\bref +§": "there is no `ref`: match on `&value` or `&mut value`",
    r"\bdyn +§": "there is no `dyn`: write `impl Trait`, or use an enum",
    r"§<\w+ +as\b": "write `T::NAME`, or `Trait::method(x)`",
    r"\bunsafe +\{|§unsafe\b": "there is no `unsafe`: leave it out",
    r"\bshared +\w+ *:.*§=": "shared memory starts without a value: write to it, then call `sync_cube()`",
    r"\bfn +\w+ *\([^)]*\b\w+ *§[,)]": "a parameter needs a type, as in `x: f32`",
    r"§where *\(": "write `select(condition, a, b)`",
    r"\bas +Block\b[^;]*§": "`as` names the type of the elements, as in `block as f16`",
    r"::<[^<>]*§\.": CONSTANT_SIZE,
    r"\bas +\w+ *§<|\bas +§[&*(\[]": "`as` names a scalar type",
}


def hint_at(span: Span) -> str | None:
    text = span.source.text
    before = text[max(span.start - _CONTEXT, 0) : span.start].rpartition("\n")[2]
    after = text[span.start : span.start + _CONTEXT].partition("\n")[0]
    around = f"{before.replace('§', ' ')}§{after.replace('§', ' ')}"
    return next((hint for pattern, hint in _HINTS.items() if re.search(pattern, around)), None)
