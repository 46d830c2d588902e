"""What the commands share in naming the files that they read and write."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path

from cubec.cli.failure import UsageError
from cubec.compiler.check.modules import Program, read_source
from cubec.compiler.errors import advice_for
from cubec.runtime.api.programs import load_program


def load(file: Path) -> Program:
    return load_program(read_source(file), file.parent, file)


def inputs(program: Program, plans: Sequence[Path]) -> list[Path]:
    """The files that no result may replace."""
    return [*program.paths, *plans]


def kernel_names(program: Program, wanted: Sequence[str] | None) -> list[str]:
    file = program.root.source.name
    for name in wanted or ():
        if name not in program.kernels:
            raise UsageError(f"{file} has no kernel `{name}`; {advice_for(name, program.kernels, 'it has')}")
    return list(dict.fromkeys(wanted or program.kernels))


def refuse_file_name(folder: Path | None, suffixes: Collection[str]) -> None:
    if folder and folder.suffix[1:] in suffixes and not folder.is_dir():
        raise UsageError(f"-o takes a folder, and {folder} looks like a file; the results are named for you")


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace files that cubec did not write, or were edited")
