"""The process in which hiprtc runs. It answers pickled requests on its standard streams, until they close.

It imports nothing of cubec's, so that it starts quickly.
"""

from __future__ import annotations

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from hip import hiprtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


def compiled(source: str, options: list[str]) -> bytes:
    program = _checked(hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []))

    def fetched(part: str) -> bytes:
        contents = bytearray(_checked(getattr(hiprtc, f"hiprtcGet{part}Size")(program)))
        if contents:
            _checked(getattr(hiprtc, f"hiprtcGet{part}")(program, contents))
        return bytes(contents)

    try:
        if status := hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{status.name}\n{log}")
        return fetched("Code")
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def serve() -> None:
    """An answer is a code object, or text that says why there is none."""
    # What the compiler prints must not get among the answers.
    answers = os.dup(1)
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError), open(answers, "wb") as stream:
        while True:
            source, options = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump(compiled(source, options), stream)
            except RuntimeError as error:
                pickle.dump(str(error), stream)
            stream.flush()


if __name__ == "__main__":
    serve()
