"""`cubec bench`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from cubec.cli import files, generated
from cubec.cli.bench import results, table
from cubec.cli.failure import FAILED, UsageError
from cubec.compiler.errors import advice_for, printable
from cubec.runtime import devices
from cubec.runtime.storage import outputs

SUMMARY = "measure the kernel library against PyTorch and NumPy"
DESCRIPTION = """\
Checks and then times the operations of cubec.ops on one device, in turns with the peers
that run on the same hardware: PyTorch on a GPU, and NumPy and PyTorch on a CPU.

  cubec bench                                     every case, as a table
  cubec bench matmul softmax --device wgpu        just these
  cubec bench --json run.json --chart run.svg     also saves the figures, and draws them
  cubec bench --from run.json --chart run.svg     draws saved figures again

The cases are copy, transpose, sum, cumsum, softmax, rms_norm, layer_norm, matmul,
matmul_gelu, einsum, conv2d, attention, attention_causal, q4_1 and q4_16."""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", metavar="CASE", nargs="*", help="default: all")
    parser.add_argument("--device", metavar="D", help="cuda, hip, wgpu, opencl or interp; default: the fastest")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, smaller sizes, and by default four cases")
    parser.add_argument("--alone", action="store_true", help="without peers")
    parser.add_argument("--json", metavar="FILE", type=Path, help="saves the figures")
    parser.add_argument("--chart", metavar="FILE", type=Path, help="draws the figures as an SVG")
    parser.add_argument("--from", metavar="FILE", type=Path, dest="saved", help="shows saved figures; runs nothing")
    files.add_force(parser)


def run(options: argparse.Namespace) -> int:
    # Imported late, so that the other commands do not wait for Jinja or the kernel library.
    from cubec.cli.bench import chart

    _check_files(options)
    if options.saved:
        if options.cases or options.device or options.quick or options.alone:
            raise UsageError("--from runs nothing, so it takes no case, --device, --quick or --alone")
        report = results.load(options.saved)
        print(table.heading(report), *map(table.row, report.results), sep="\n")
    else:
        report = _measured(options)
    forms = (options.json, results.as_json), (options.chart, chart.draw)
    saved = {path: generated.output(text_of(report)) for path, text_of in forms if path}
    outputs.write_all(saved, options.force, filter(None, [options.saved]))
    failed = [result for result in report.results if result.outcome == results.FAILED]
    for result in failed:
        print(printable(f"error: {result.name}: {result.reason}"), file=sys.stderr)
    return FAILED if failed else 0


def _check_files(options: argparse.Namespace) -> None:
    """Before the run, so that its figures are not lost."""
    named = [os.path.realpath(path) for path in (options.saved, options.json, options.chart) if path]
    if len(set(named)) < len(named):
        raise UsageError("--from, --json and --chart must name different files")
    if options.chart and options.chart.suffix.lower() != ".svg":
        raise UsageError(f"a chart is an SVG file, so {options.chart} must end in .svg")
    planned = dict.fromkeys(filter(None, (options.json, options.chart)), generated.output(""))
    outputs.check(planned, options.force, filter(None, [options.saved]))


def _measured(options: argparse.Namespace) -> results.Report:
    """Prints each row as soon as it is known."""
    from tqdm import tqdm

    from cubec.cli.bench import peers
    from cubec.cli.bench.cases import CASES, QUICK
    from cubec.cli.bench.session import Session

    for name in options.cases:
        if name not in CASES:
            raise UsageError(f"there is no case `{name}`; {advice_for(name, CASES, 'use')}")
    names = options.cases or (QUICK if options.quick else CASES)
    # PyTorch comes first, since it needs its own releases of the CUDA libraries that both load.
    torch = None if options.alone else peers.installed_torch()
    device = devices.device(options.device)
    session = Session(peers.Alone(device) if options.alone else peers.beside(device, torch), options.quick)
    report = session.empty_report()
    print(table.heading(report), flush=True)
    chosen = [case for name, case in CASES.items() if name in names]
    with tqdm(chosen, unit="case", leave=False, disable=not (sys.stderr and sys.stderr.isatty())) as bar:
        for case in bar:
            bar.set_description(case.name)
            report.results.append(result := session.measure(case))
            with bar.external_write_mode():
                print(table.row(result), flush=True)
    return report
