"""`cubec build`."""

from __future__ import annotations

import argparse
from pathlib import Path

from cubec.cli import files, generated, joining, settings
from cubec.cli.failure import UsageError
from cubec.compiler import dump_ast, dump_ir, pipeline, targets, types
from cubec.compiler.ir import nodes as ir
from cubec.runtime.storage import outputs

SUMMARY = "compile kernels to CUDA, HIP, WGSL or OpenCL source"
DESCRIPTION = """\
Compiles the file's kernels to source for one target. It needs no device.

--set says what a launch would have said:
  F=f32  O=Relu  N=4        a generic
  radius=2  side=Side::Lhs  a comptime parameter, in the language's syntax
  bias=Some  bias=None      an Option of a buffer
  x.rank=3                  a tensor's rank, where its use leaves a choice
  x.strided=true            a tensor whose innermost stride may not be 1
  x.layout=Rows             a layout between a view and its tensor
  x.box=64,64  x.swizzle=128   a tensor map's box, and its swizzle in bytes
  cube_dim=16,16            the size of a cube; a kernel without #[launch] needs this,
  launch=units              or this
  usize=u64                 64-bit positions

A kernel that takes tiles needs --plan. Its arrays are taken to be contiguous and aligned, but for:
  x.rank=2  x.transposed=true  x.strided=true  x.alignment=unknown
  space.n=1001              a dynamic extent that need not be whole lines

  cubec build saxpy.cube --target wgsl --set F=f32
  cubec build saxpy.cube --target cuda --arch sm_90a --set F=bf16 -o out"""


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a .cube file")
    add("--target", required=True, choices=targets.NAMES, help="the language to write")
    settings.add_options(parser)
    add("--line-size", type=int, choices=types.LINE_SIZES, help="LINE_SIZE (default: the widest worth having)")
    add("--dump", metavar="ast|ir[=STAGE]", help="give the typed AST, or the IR after the last stage, one, or `all`")
    add("--explain", action="store_true", help="give what was decided: units, layouts, shared memory, and any spill")
    add("-o", "--output", type=Path, metavar="DIR", help="write DIR/KERNEL.cu, .hip, .wgsl or .cl in place of printing")
    files.add_force(parser)


def run(options: argparse.Namespace) -> None:
    target = settings.named_target(options.target, options.arch)
    form, _, stage = (options.dump or "").partition("=")
    if options.dump is not None and options.dump != "ast" and form != "ir":
        raise UsageError(f"--dump takes `ast`, `ir` or `ir=STAGE`, not `{options.dump}`")
    if options.explain and (form or options.output):
        raise UsageError(f"--explain prints a report, and does not go with {'--dump' if form else '-o'}")
    suffixes = [targets.default_target(name).file_suffix for name in targets.NAMES]
    files.refuse_file_name(options.output, [*suffixes, "ast", "ir"])
    program, stated = settings.accept_chosen(options, target)
    accepted = {name: each[0].accepted for name, each in stated.items()}

    if options.explain:
        # Imported here, since it brings in all of the compiler for block kernels.
        from cubec.runtime.devices.ptxas import explained

        print("\n".join(map(explained, accepted.values())), end="")
        return
    if form == "ast":
        texts = {name: dump_ast.dump(each.kernel) for name, each in accepted.items()}
    elif form:
        texts = {name: _ir(each, stage) for name, each in accepted.items()}
    else:
        made = {name: pipeline.generate(each) for name, each in accepted.items()}
        texts = {name: each.source for name, each in made.items()}
        entries = {each.description.entry: each.source for each in made.values()}
        if options.output is None and len(entries) < len(made):
            raise UsageError("two of these kernels have the same name in the output; use --kernel or -o")
    if options.output is None:
        generated.show("\n".join(texts.values()) if form else joining.join(entries))
    else:
        suffix = form or target.file_suffix
        results = {options.output / f"{name}.{suffix}": generated.output(text) for name, text in texts.items()}
        outputs.write_all(results, options.force, files.inputs(program, options.plan))


def _ir(accepted: pipeline.Accepted, wanted: str) -> str:
    stages: dict[str, str] = {}

    def observe(stage: str, body: ir.Block) -> None:
        stages[stage] = f"// {accepted.specialisation.kernel}, after {stage}\n{dump_ir.dump(body)}"

    pipeline.generate(accepted, observe)
    if wanted == "all":
        return "\n".join(stages.values())
    if wanted and wanted not in stages:
        raise UsageError(f"there is no stage `{wanted}`; the stages are {', '.join(stages)}")
    return stages[wanted or list(stages)[-1]]
