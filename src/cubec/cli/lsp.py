"""`cubec lsp`."""

from __future__ import annotations

import argparse

SUMMARY = "serve an editor with diagnostics, hover, definitions and completion"
DESCRIPTION = """\
Speaks the Language Server Protocol on stdin and stdout. An editor starts it for .cube files.
It needs no device.

  cubec lsp"""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="changes nothing; some editors pass it")


def run(options: argparse.Namespace) -> int:
    # Imported here, since pygls is slow to load.
    from cubec.editor.server import serve

    return serve()
