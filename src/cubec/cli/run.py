"""`cubec run`."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from cubec.cli import files, npy, parsing, settings
from cubec.cli.failure import UsageError
from cubec.cli.values import Reader
from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host.arrays import Buffer
from cubec.compiler.targets import Target
from cubec.runtime import devices
from cubec.runtime.arguments.views import memory_of
from cubec.runtime.launch.launcher import Launcher
from cubec.runtime.launch.options import Options
from cubec.runtime.storage import outputs

SUMMARY = "run a kernel on .npy and .npz files"
DESCRIPTION = """\
Launches one kernel, and writes DIR/NAME.npy for each &mut argument. If anything fails, no
file is changed. A result replaces only an earlier result, or the file that it started from.

Arguments go by name. An array is a .npy file or zeros, and the rest is in the language's
syntax:
  x=x.npy  out='zeros(f32, 64, 1000)'  a=2.0  flag=true  bias=None  side=Side::Lhs
  size='(4, 8)'  pair='Pair { a: 1, b: 2 }'  F=f16  O=Relu

A .npz file by itself gives each parameter that it has an array for. One array of it is
x=data.npz:positions. For a buffer of structs, pass a structured array or zeros(Particle, 100).

An array stands behind a view as it is, or in one of these:
  x='view(x.npy, Rows { rows: 3, cols: 4 })'   x='tensor_map(x.npy, (64, 64), 128)'
  w='quantized(values.npy, scales.npy, "q4", (1, 32))'

With --plan, an array or a quantized view also stands behind a tile.

  cubec run saxpy.cube saxpy a=2.0 x=x.npy y=y.npy -o out"""


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a .cube file")
    add("kernel", metavar="KERNEL", help="the name of a kernel in it")
    add(
        "arguments",
        nargs="*",
        default=[],
        metavar="NAME=VALUE",
        help="a parameter or a generic, or a .npz file of several",
    )
    add("--device", help=f"{', '.join(devices.NAMES)}; `cuda:1` is the second (default: CUBEC_DEVICE, or the fastest)")
    add("-o", "--output", type=Path, metavar="DIR", help="where the results go")
    files.add_force(parser)
    settings.add_plan(parser)
    add("--line-size", type=int, choices=types.LINE_SIZES, help="LINE_SIZE (default: the widest that fits)")
    add("--debug", action="store_true", help="fail on an index out of range or a failed assert")
    add("--stages", type=int, metavar="N", help="a hint for a block kernel, as is --cube-dim")
    geometry = parser.add_argument_group("geometry, for a kernel without #[launch]")
    counts = geometry.add_mutually_exclusive_group()
    counts.add_argument("--units", type=int, metavar="N", help="this many independent units")
    counts.add_argument("--cubes", metavar="X[,Y[,Z]]", help="this many cubes")
    geometry.add_argument("--cube-dim", metavar="X[,Y[,Z]]", help="of this many units each")


def run(options: argparse.Namespace) -> None:
    archives = [each for each in options.arguments if "=" not in each and each.lower().endswith(".npz")]
    texts = parsing.by_name([each for each in options.arguments if each not in archives])
    if options.device is not None and re.sub(r":\d+$", "", options.device) not in devices.NAMES:
        raise UsageError(f"`{options.device}` is not a device; use one of {', '.join(devices.NAMES)}")
    files.refuse_file_name(options.output, ["npy"])
    program = files.load(options.file)
    (kernel,) = files.kernel_names(program, [options.kernel])
    launcher = Launcher(program, program.kernels[kernel], None)
    signature, using = launcher.signature, _using(options, launcher.launch_attribute is not None)
    texts = _members(archives, signature.names, texts) | texts
    plan = settings.plan_of(kernel, launcher.tiles, settings.plans_for(program, [kernel], options.plan))
    try:
        launcher.by_name((), texts, Options(plan=plan))
    except LaunchError as error:
        known = f"it takes {', '.join([*signature.names, *signature.generics])}"
        raise UsageError(str(error).replace("options go in `.using(...)`", known)) from None

    device = devices.device(options.device)
    reader, chosen = Reader(program, device.target), Options(device, plan=plan)
    readers = {name: reader.type_ for name, generic in signature.generics.items() if generic.const_type is None}
    try:
        given = {name: readers.get(name, reader.value)(name, text) for name, text in texts.items()}
        for name, value in given.items():
            # NumPy saves a number as an array with no axes.
            is_by_value = name in signature.generics or "&" not in signature.written_types[name].span.text
            if is_by_value and isinstance(value, np.ndarray) and not value.ndim:
                given[name] = value.item()
        results = _written(launcher, given, chosen, device.target)
    except LaunchError as error:
        message = str(error).replace("a NumPy array or a device tensor", "a .npy file")
        raise UsageError(message.replace("`cubec.tensor_map", "`tensor_map")) from None
    if results and options.output is None:
        raise UsageError(f"`{kernel}` writes {', '.join(results)}; say where with -o DIR")
    saved = {options.output / name: _output(reader, options.output / name, array) for name, array in results.items()}
    outputs.check(saved, options.force, inputs := files.inputs(program, options.plan))

    launcher.launch((), given, chosen.changed(using))
    device.sync()
    outputs.write_all(saved, options.force, inputs)


def _members(archives: list[str], parameters: list[str], stated: dict[str, str]) -> dict[str, str]:
    """The arguments that .npz files give."""
    found: dict[str, str] = {}
    for archive in archives:
        if not (names := [each for each in npy.names_in(Path(archive)) if each in parameters]):
            raise UsageError(f"{archive} has no array named after a parameter; write NAME={archive}:ARRAY")
        for name in (each for each in names if each not in stated):
            if found.setdefault(name, f"{archive}:{name}") != f"{archive}:{name}":
                raise UsageError(f"`{name}` is in several files; choose one, as in {name}={archive}")
    return found


def _using(options: argparse.Namespace, has_launch: bool) -> dict[str, Any]:
    if not has_launch and options.units is None and not (options.cubes and options.cube_dim):
        raise UsageError(f"`{options.kernel}` has no `#[launch]`; give --units, or --cubes with --cube-dim")
    if options.cubes is not None and options.cube_dim is None:
        raise UsageError("--cubes needs --cube-dim")
    if options.units is not None and options.units < 0:
        raise UsageError("--units cannot be negative")
    return {
        "line_size": options.line_size,
        "debug": options.debug,
        "stages": options.stages,
        "units": options.units,
        "cubes": None if options.cubes is None else settings.counts("--cubes", options.cubes, lowest=0),
        "cube_dim": None if options.cube_dim is None else settings.counts("--cube-dim", options.cube_dim),
    }


def _output(reader: Reader, path: Path, result: Any) -> outputs.Output:
    """A result may replace the file that it started from, and no other input."""
    target = os.path.realpath(path)
    inputs = [(source, array) for source, array in reader.inputs if os.path.exists(target) and source.samefile(target)]
    own = [source for source, array in inputs if array is result]
    if inputs and not own:
        raise UsageError(f"the result {path} would replace another argument's input; choose another folder with -o")
    return npy.output(result, own)


def _written(launcher: Launcher, given: dict[str, Any], options: Options, target: Target) -> dict[str, Any]:
    """The arrays that the kernel may write, by file name. One inside a struct is `parameter.field.npy`."""
    adapted, key = launcher.adapted((), given, options)
    leaves = launcher.signature.match(adapted, key, target).leaves(adapted)
    arrays = {leaf.name: leaf.region.host for leaf in leaves if isinstance(leaf, Buffer) and leaf.type.mutable}
    # A tile's array is bound in another order, and saved as it was given.
    arrays |= {name: memory_of(given[name]) for name in launcher.tiles if name in arrays}
    return {re.sub(r"\[(\d+)\]", r".\1", name) + ".npy": array for name, array in arrays.items()}
