"""`cubec export`."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from cubec.cli import files, generated, settings
from cubec.cli.failure import UsageError
from cubec.compiler import targets, types
from cubec.runtime.storage import outputs

SUMMARY = "write kernels with a C++ or JavaScript launcher that needs no Python"
DESCRIPTION = """\
Writes the file's kernels, each with a launcher that checks its arguments and works out its geometry.

  --for cpp   NAME.h, and NAME.cu or NAME.hip
  --for js    NAME.js, NAME.d.ts, and NAME.KERNEL.wgsl for each kernel

--set fixes generics, comptime parameters, ranks, layouts and boxes; `cubec build --help` lists how.
With --plan, a launcher takes plain tensors for a kernel's tiles, and finds the dynamic extents from them.

  cubec export saxpy.cube --for cpp --set F=f32 -o out
  cubec export saxpy.cube --for cpp --arch gfx942 --set F=f16 --name saxpy_f16 -o out
  cubec export gelu.cube --for js --set F=f32 --in-place x,out -o out"""


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a .cube file")
    add("--for", dest="language", required=True, choices=("cpp", "js"), help="the launchers' language")
    add("--target", choices=("cuda", "hip"), help="for cpp (default: hip for a gfx architecture, else cuda)")
    settings.add_options(parser)
    add("--line-size", type=int, choices=types.LINE_SIZES, help="only this LINE_SIZE (default: the widest, and 1)")
    add("--in-place", action="append", default=[], metavar="A,B", help="these may be one array; may be repeated")
    add("--name", help="for the files and the C++ namespace (default: FILE's)")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write into")
    files.add_force(parser)


def run(options: argparse.Namespace) -> None:
    # Imported here, since Jinja is slow to load and most commands never need it.
    from cubec.compiler.export import cpp, js, kernels

    target, name = _target(options), options.file.stem if options.name is None else options.name
    # It stands in an `#include`, which has no escapes.
    if not re.fullmatch(r"\w[\w .+-]*", name):
        raise UsageError(f"{name!r} cannot name the exported files; give --name with letters, digits, `_` and `-`")
    files.refuse_file_name(options.output, ["h", "cu", "hip", "js", "ts", "wgsl"])
    groups = [_group(each) for each in options.in_place]
    program, accepted = settings.accept_chosen(options, target)
    exported = [kernels.exported(program, each, options.line_size is not None, groups) for each in accepted.values()]
    for group in groups:
        if not any(kernel.works_in_place(group) for kernel in exported):
            raise UsageError(f"--in-place {','.join(group)}: no kernel has all these buffers and writes one of them")
    texts = (cpp if options.language == "cpp" else js).files(name, exported)
    results = {options.output / file: generated.output(text) for file, text in texts.items()}
    outputs.write_all(results, options.force, files.inputs(program, options.plan))


def _target(options: argparse.Namespace) -> targets.Target:
    if options.language == "js":
        if options.target or options.arch:
            raise UsageError("--target and --arch go with --for cpp; --for js always writes WGSL")
        return targets.default_target("wgsl")
    implied = "hip" if (options.arch or "").startswith("gfx") else "cuda"
    return settings.named_target(options.target or implied, options.arch)


def _group(text: str) -> list[str]:
    names = list(dict.fromkeys(each.strip() for each in text.split(",")))
    if len(names) < 2:
        raise UsageError(f"--in-place takes two or more buffers, as in x,out, not `{text}`")
    return names
