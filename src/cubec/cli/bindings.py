"""`cubec bindings`."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import sys
from pathlib import Path

import cubec
from cubec.cli import files, generated, parsing, settings
from cubec.cli.failure import UsageError
from cubec.compiler import types
from cubec.compiler.bindings.annotations import TileMemory
from cubec.compiler.bindings.signatures import tile_parameters
from cubec.compiler.check.builtins import StaticAssertionError
from cubec.compiler.check.modules import Program, read_source
from cubec.compiler.errors import Error, LocatedError, Source, UnsupportedError
from cubec.compiler.export.tailored import long_launches
from cubec.compiler.syntax import tree
from cubec.runtime.api.embedded import Embedded
from cubec.runtime.api.programs import parse, snapshot_of
from cubec.runtime.arguments.tile.refusal import Refusal
from cubec.runtime.arguments.tile.written import WrittenPlan
from cubec.runtime.storage import cache, outputs

SUMMARY = "write a typed Python module for a file's kernels"
DESCRIPTION = """\
Writes a Python module with a typed function for each kernel, a class for each
struct and enum, and the doc comments. It holds a copy of the .cube files, and
refuses to load beside files that have changed.

With --set it also holds generated code, and never needs the parser. The settings
are those of `cubec build`, and a name that is repeated gives each combination.

With --plan, a kernel takes arrays for its tiles, and binds them by the first plan
that names them all. The module holds a copy of each plan.

  cubec bindings saxpy.cube -o saxpy_kernels.py
  cubec bindings saxpy.cube -o saxpy_kernels.py --set F=f32 F=bf16 --target cuda:sm_90a"""

_MARKER = "# Written by `cubec bindings`. Edit the .cube file and run that again."
_TARGETS = "cuda:sm_80", "cuda:sm_90a", "hip:gfx942", "wgsl", "opencl"


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a .cube file")
    add("-o", "--output", type=Path, required=True, metavar="MODULE.py", help="the module to write")
    files.add_force(parser)
    add("--set", action="append", nargs="?", metavar="NAME=VALUE", help="embed generated code; more may follow")
    settings.add_plan(parser)
    add("--kernel", action="append", metavar="NAME", help="embed only this kernel; may be repeated")
    add("--target", action="append", metavar="NAME[:ARCH]", help=f"may be repeated (default: {', '.join(_TARGETS)})")
    add(
        "--line-size", action="append", type=int, choices=types.LINE_SIZES, help="may be repeated (default: the widest)"
    )


def run(options: argparse.Namespace) -> None:
    # Imported here, since Jinja is slow to load and other commands may not need it.
    from cubec.compiler.bindings.python import Binder

    output = options.output
    if output.suffix != ".py":
        raise UsageError(f"-o takes the name of a Python module, such as kernels.py, not {output}")
    on_disk = files.load(options.file)
    snapshot, embedded = snapshot_of(on_disk).relative(), Embedded()
    embeds = any(each is not None for each in (options.set, options.kernel, options.target, options.line_size))

    def embed_tree(source: Source) -> tuple[tree.Item, ...]:
        # Not from the cache, so that the module's bytes never depend on what is in it.
        return embedded.trees.setdefault((source.name, source.text), parse(source))

    program = snapshot.load(embed_tree) if embeds else snapshot.load()
    plans = settings.plans_for(program, list(program.kernels), options.plan)
    binder = Binder(program, _memories(program, plans))
    if embeds:
        _embed(program, options, plans, embedded)
        # Evaluating the constants parses the library's files that they need, which embeds those trees too.
        list(binder.constants())
    home = options.file.parent.resolve()
    text = binder.render(
        marker=_MARKER,
        made_by=f"cubec {cubec.__version__}",
        folder=_relative(home, os.path.realpath(output.parent)),
        snapshot=snapshot,
        plans={_relative(file.resolve(), home): read_source(file).text for file in options.plan},
        compiler=cache.files_digest(),
        sources=embedded.sources,
        packed=embedded.packed() if embeds else None,
    )
    outputs.write_all({output: generated.output(text)}, options.force, files.inputs(on_disk, options.plan))
    # Python would keep the old bytecode for a module of the same size that was rewritten within a second.
    Path(importlib.util.cache_from_source(output)).unlink(missing_ok=True)


def _relative(path: Path, start: Path | str) -> str:
    return Path(os.path.relpath(path, start)).as_posix()


def _memories(program: Program, plans: list[WrittenPlan]) -> dict[tuple[str, str], set[TileMemory]]:
    """By kernel and tile. A plan that binds no kernel is refused, in the words for the kernel that it comes nearest."""
    tiles = {name: own for name, each in program.kernels.items() if plans and (own := tile_parameters(program, each))}
    found: dict[tuple[str, str], set[TileMemory]] = {}
    for plan in plans:
        shares = {kernel: len(plan.lacking(own)) / len(own) for kernel, own in tiles.items()}
        nearest = min(shares, key=shares.__getitem__)
        settings.plan_of(nearest, tiles[nearest], [plan])
        for kernel, own in tiles.items():
            for name in own if plan.binds(own) else ():
                steps = plan.steps(name)
                memory: TileMemory = "unbound" if steps.unbound else "packed" if steps.packed else "plain"
                found.setdefault((kernel, name), set()).add(memory)
    return found


def _combinations(words: list[str], line_sizes: list[int | None]) -> list[settings.Settings]:
    choices: dict[str, list[str]] = {}
    for word in dict.fromkeys(words):
        (name,) = parsing.by_name([word])
        choices.setdefault(name, []).append(word)
    return [settings.Settings(each, size) for each in itertools.product(*choices.values()) for size in line_sizes]


def _each_plan(program: Program, kernel: str, plans: list[WrittenPlan]) -> list[list[WrittenPlan]]:
    """One at a time, those that name all of its tiles. Where none does, `settings` has the words for that."""
    tiles = tile_parameters(program, program.kernels[kernel])
    return [[plan] for plan in plans if plan.binds(tiles)] or [plans]


def _embed(program: Program, options: argparse.Namespace, plans: list[WrittenPlan], embedded: Embedded) -> None:
    """A kernel or a target that was not asked for by name may be left out, with a note. Each value must be used."""
    names = files.kernel_names(program, options.kernel)
    chosen = {word: settings.named_target(*word.split(":", 1)) for word in options.target or _TARGETS}
    every = _combinations(list(filter(None, options.set or ())), options.line_size or [None])
    served: set[tuple[str, str]] = set()
    refusals: list[tuple[str, str, str, Error, set[tuple[str, str]]]] = []
    pairs = [(name, own) for name in names for own in _each_plan(program, name, plans)]
    for (name, own), stated, word in itertools.product(pairs, every, chosen):
        stated.read, stated.plans = set(), own
        try:
            accepted = settings.accept(program, name, chosen[word], stated).accepted
            for each in accepted, *long_launches(program, accepted):
                embedded.add(program.digest, each)
            served |= stated.read
        except (UsageError, UnsupportedError, StaticAssertionError, Refusal) as error:
            if options.kernel and (options.target or isinstance(error, UsageError)):
                raise
            # Another plan may have served the same kernel.
            plan = f" with {own[0].title}" if sum(each == name for each, _ in pairs) > 1 else ""
            refusals.append((name, plan, word, error, stated.read))
    notes: dict[tuple[str, str, str], dict[str, None]] = {}
    for name, plan, word, refusal, read in refusals:
        if not embedded.variants or read - served:
            raise refusal
        why = refusal.message if isinstance(refusal, LocatedError) else str(refusal)
        notes.setdefault((name, plan, why), {})[word] = None
    if not embedded.variants:
        raise Error(f"{options.file} has no `kernel fn` to embed")
    for (name, plan, why), words in notes.items():
        where = f" for {', '.join(words)}" * (len(words) < len(chosen))
        print(f"note: `{name}` is not embedded{plan}{where}: {why}", file=sys.stderr)
    for stated in every:
        stated.refuse_unused()
