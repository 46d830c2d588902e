"""The language's names as Python can spell them."""

import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable


def python_names(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """A name that Python can take stays as it is. Any other gets underscores until it is free."""
    given = list(names)
    chosen = {name: name for name in given if _spelled(name) == name and name not in reserved}
    for name in given:
        if name not in chosen:
            spelled = _spelled(name)
            while spelled in reserved or spelled in chosen.values():
                spelled += "_"
            chosen[name] = spelled
    return {name: chosen[name] for name in given}


def _spelled(name: str) -> str:
    # Python reads names in this form, and rewrites those that start with two underscores inside a class.
    letters = [each if f"_{each}".isidentifier() else "_" for each in unicodedata.normalize("NFKC", name)]
    spelled = re.sub(r"^_{2,}|^_$", "_u", "".join(letters))
    return spelled + "_" if keyword.iskeyword(spelled) else spelled if spelled.isidentifier() else f"_{spelled}"
