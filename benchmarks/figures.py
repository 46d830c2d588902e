"""How a benchmark reports: its sections, its printed lines and the results file.

The file has an entry for each section, such as `host.ops`, with the machine, the date and the figures. A section that
runs again replaces its entry, unless it fails before its first figure.
"""

import argparse
import datetime
import json
import platform
import re
import sys
import time
import traceback
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import cubec

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results.json"
COPY = "a device copy"
# For each kind of work that `cubec bench` counts.
UNITS = {"bytes": ("GB/s", 10**9), "operations": ("TFLOP/s", 10**12), "weights": ("Tweight/s", 10**12)}
_FORMAT = 1
_LIBRARIES = "cubec", "numpy", "torch", "triton", "cupy", "jax", "wgpu"
# Of the section that is running.
_figures, _errors = [], []
# The cases that the command line names.
_chosen = []


@dataclass(frozen=True)
class Figure:
    name: str
    # Tells apart the figures that share a name, which the docs show as a range.
    detail: str
    unit: str
    ours: float | None
    peer: str
    theirs: float | None
    # Ours over theirs.
    ratio: float | None
    # For the ratio, or for our figure if there is no peer.
    bar: float | None

    @property
    def is_rate(self):
        """More is better for a rate, and less for anything else."""
        return self.unit.endswith("/s")

    @property
    def misses_bar(self):
        value = self.ratio if self.peer else self.ours
        return self.bar is not None and not (value >= self.bar if self.is_rate else value <= self.bar)

    def __str__(self):
        ours = f"{number(self.ours)} {self.unit}"
        theirs = f"{self.peer} {number(self.theirs)}  {self.ratio:6.3f}" if self.peer else ""
        verdict = "MISSED" if self.misses_bar else "met"
        bar = "" if self.bar is None else f"(bar {'>=' if self.is_rate else '<='} {self.bar:g}: {verdict})"
        return f"{', '.join(filter(None, (self.name, self.detail))):52} {ours:>13} {theirs:>34}  {bar}".rstrip()


def example(name):
    """The example kernel that has its file's name."""
    return getattr(cubec.load(ROOT / "examples" / name / f"{name}.cube"), name)


def number(value):
    if value is None:
        return ""
    digits = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f}"


def report(name, unit, ours, peer="", theirs=None, bar=None, detail="", is_saved=True):
    figure = Figure(name, detail, unit, ours, peer, theirs, ours / theirs if peer else None, bar)
    print(figure, flush=True)
    if is_saved:
        _figures.append(figure)


def is_chosen(case):
    return not _chosen or case in _chosen


def summary(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextmanager
def attempt(name):
    """Reports a failure, and lets the run go on."""
    try:
        yield
    except Exception as error:
        traceback.print_exception(error, limit=-3)
        _errors.append(f"{name}: {summary(error)}")
        print(f"FAILED {_errors[-1]}", flush=True)


def load(path):
    """The sections of a results file, by name."""
    saved = json.loads(Path(path).read_text(encoding="utf-8"))
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT or "sections" not in saved:
        raise ValueError(f"{path} is not a results file of the benchmarks")
    return saved["sections"]


def save(path, sections):
    """Keeps the other sections that the file has."""
    merged = (load(path) if path.exists() else {}) | sections
    text = json.dumps({"format": _FORMAT, "sections": dict(sorted(merged.items()))}, indent=1, ensure_ascii=False)
    # One line for each figure.
    text = re.sub(r'\{\n +"name".*?\n +\}', lambda found: re.sub(r"\n +", " ", found[0]), text, flags=re.S)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(path)


def _processor():
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return found[1] if found else platform.processor()


def _machine(device):
    versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {
        "device": device,
        "host": _processor(),
        "versions": {"python": platform.python_version(), **versions},
        "date": datetime.date.today().isoformat(),
    }


def main(description, *functions, on_cpu=(), cases=()):
    """Runs the sections that the command line names. Each is a function. The status is 1 if any failed.

    Those named in `on_cpu` need no GPU. With `cases`, the command line can pick among those names, and the run ends
    with all its lines once more.
    """
    sections = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(sections)}; default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the results file to write, or to add to")
    if cases:
        parser.add_argument("--cases", nargs="+", choices=list(cases), metavar="CASE", help=", ".join(cases))
    options, has_failed, lines = parser.parse_intermixed_args(), False, []
    _chosen[:] = getattr(options, "cases", None) or []
    if unknown := [name for name in options.sections if name not in sections]:
        parser.error(f"there is no section {unknown[0]}; use {', '.join(sections)}")
    if options.json:
        # Before the run, so that its figures are not lost.
        try:
            save(options.json, {})
        except (OSError, ValueError) as error:
            parser.error(f"cannot add to {options.json}: {error}")
    for name in options.sections or sections:
        title, start = f"{Path(sys.argv[0]).stem}.{name}", time.perf_counter()
        _figures.clear()
        _errors.clear()
        with attempt(title):
            sections[name]()
        print(f"-- {title} took {time.perf_counter() - start:.0f} s", flush=True)
        has_failed |= bool(_errors)
        lines += [*map(str, _figures), *(f"FAILED {error}" for error in _errors)]
        if options.json and _figures:
            device = _processor() if name in on_cpu else cubec.device("cuda").description
            save(options.json, {title: _machine(device) | {"errors": _errors, "figures": list(map(asdict, _figures))}})
    if cases:
        print("", *lines, sep="\n")
    sys.exit(int(has_failed))
