"""Gives everything in one generated file a name that is unique and that the target does not reserve."""

import re
import unicodedata
from collections.abc import Callable

# Helper functions end in the type that they serve, so no user's name may.
_HELPER_LIKE = re.compile(r".*_([iuf](8|16|32|64)|bf16|e4m3|e5m2|kernel)")
_LONGEST = 64


def plain(name: str) -> str:
    """As near to the name as every target allows: ASCII, with no leading or double underscore."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    letters = re.sub(r"[\W_]+", "_", letters).strip("_")[:_LONGEST].rstrip("_")
    return letters if letters[:1].isalpha() else f"v{letters}"


class Names:
    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self.is_reserved = is_reserved
        self.taken: set[str] = set()
        self.repeats: dict[str, int] = {}

    def fresh(self, wanted: str | None) -> str:
        stem = plain(wanted) if wanted else "t"
        # Capitals are how C headers name their macros.
        stem = stem.lower() if stem[0].isupper() else stem
        name = stem if wanted else ""
        while not name or name in self.taken or self.is_reserved(name) or _HELPER_LIKE.fullmatch(name):
            count = self.repeats[stem] = self.repeats.get(stem, 0) + 1
            is_refused = count == 1 and stem not in self.taken
            name = f"t{count}" if not wanted else f"{stem}_" if is_refused else f"{stem}_{count}"
        self.taken.add(name)
        return name
