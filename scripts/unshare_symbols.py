"""Makes a 64-bit ELF library keep its C++ statics to itself, as if it had been built with -fno-gnu-unique.

The loader gives a "GNU unique" symbol one definition in the whole process, whatever its version. Two releases of LLVM
then use each other's tables, and the one that is loaded second aborts. A weak symbol does respect versions.

PoCL also makes its unversioned copies of LLVM's templates global, and those win over any version. So each weak
definition becomes "protected", which binds the library's own uses to it.
"""

import struct
import sys
from pathlib import Path

DYNAMIC_SYMBOLS, WEAK, GNU_UNIQUE, PROTECTED = 11, 2, 10, 3


def unshare(library: Path) -> None:
    image = bytearray(library.read_bytes())
    (sections,), (section_size, count) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<HH", image, 0x3A)
    for header in range(sections, sections + count * section_size, section_size):
        kind, start, size, symbol_size = struct.unpack_from("<4xI16xQQ16xQ", image, header)
        if kind == DYNAMIC_SYMBOLS:
            # The high half of a symbol's fifth byte is its binding. Its visibility and its section follow.
            for info in range(start + 4, start + size, symbol_size):
                if image[info] >> 4 == GNU_UNIQUE:
                    image[info] = WEAK << 4 | image[info] & 0xF
                if image[info] >> 4 == WEAK and any(image[info + 2 : info + 4]):
                    image[info + 1] = PROTECTED
    # A new file, since this one may be a hard link into the package manager's cache.
    draft = library.with_name(library.name + ".new")
    draft.write_bytes(image)
    draft.chmod(library.stat().st_mode)
    draft.replace(library)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        unshare(Path(name).resolve())
