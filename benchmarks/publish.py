"""Rewrites the figures in README.md and docs/performance.md, and draws docs/bench.svg, from benchmarks/results.json.

It needs no GPU. The sections of any files that are named first replace those in results.json.
"""

import argparse
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import figures
from figures import COPY, RESULTS, ROOT, UNITS, Figure, number

from cubec.cli.bench import chart
from cubec.cli.bench.results import MEASURED, Report, Result

TIMES = "\N{MULTIPLICATION SIGN}"
# A page has `<!-- figures: SECTION ... -->` and `<!-- end -->` around each part that is written here.
_PART = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.S)
_LIBRARIES = {"torch": "PyTorch", "triton": "Triton", "cupy": "CuPy", "jax": "JAX"}
_SUITE, _SUITE_ROUNDS = "library.suite", 12


def grouped(entries, key):
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())


def rows_of(section):
    """For each name, a list of figures for each of its peers."""
    found = [Figure(**each) for each in section["figures"]]
    return [grouped(row, lambda each: each.peer) for row in grouped(found, lambda each: each.name)]


def strongest(peers):
    """The figures against the peer that comes closest. A copy does other work, so a peer with a bar goes before it."""
    if any(against[0].peer != COPY and against[0].bar is not None for against in peers):
        peers = [against for against in peers if against[0].peer != COPY]

    def lead(against):
        return min(each.ratio if each.is_rate else 1 / each.ratio for each in against)

    return min(peers, key=lead) if len(peers) > 1 else peers[0]


def span(values, spell=number, unit=""):
    values = [value for value in values if value is not None]
    if not values:
        return ""
    return "\N{EN DASH}".join(dict.fromkeys(map(spell, (min(values), max(values))))) + f" {unit}" * bool(unit)


def cells(against):
    """The name, our figure, the peer's, the ratio and the bar."""
    first = against[0]
    name = ", ".join(filter(None, (first.name, first.detail))) if len(against) == 1 else first.name
    theirs = span([each.theirs for each in against], unit=first.unit)
    sign = "\N{GREATER-THAN OR EQUAL TO}" if first.is_rate else "\N{LESS-THAN OR EQUAL TO}"
    missed = ", missed" * any(each.misses_bar for each in against)
    return [
        name.replace(" x ", f" {TIMES} "),
        span([each.ours for each in against], unit=first.unit),
        ", ".join(filter(None, (first.peer, theirs))),
        span([each.ratio for each in against], "{:.2f}".format),
        "" if first.bar is None else f"{sign} {first.bar:g}{missed}",
    ]


def table(sections, names):
    """The word `all` among the names shows every peer."""
    rows = []
    for peers in (row for name in names if name in sections for row in rows_of(sections[name])):
        first, *others = map(cells, peers if "all" in names else [strongest(peers)])
        rows += [first, *(["", "", *each[2:]] for each in others)]
    if not rows:
        return "The results file has no figures for this yet."
    columns = zip(("Work", "cubec", "Peer", "Ratio", "Bar"), ("---", "--:", "---", "--:", "---"), *rows, strict=True)
    heading, rule, *rows = zip(*(column for column in columns if any(column[2:])), strict=True)
    return "\n".join([f"| {' | '.join(heading)} |", f"|{'|'.join(rule)}|", *(f"| {' | '.join(row)} |" for row in rows)])


def machines(sections):
    lines = ["| Benchmarks | Device | Libraries | Date |", "|---|---|---|---|"]
    for names in grouped(sections, lambda name: (sections[name]["device"], sections[name]["date"])):
        versions = {library: version for name in names for library, version in sections[name]["versions"].items()}
        libraries = ", ".join(f"{title} {versions[name]}" for name, title in _LIBRARIES.items() if name in versions)
        scripts, first = dict.fromkeys(f"`{name.partition('.')[0]}`" for name in names), sections[names[0]]
        row = ", ".join(scripts), first["device"], libraries or f"NumPy {versions['numpy']}", first["date"]
        lines.append(f"| {' | '.join(row)} |")
    return "\n".join(lines)


def headlines(sections):
    def peers(section, name):
        for row in rows_of(sections[section]):
            if row[0][0].name == name:
                return row
        raise ValueError(f"the README quotes `{name}` of {section}, which has no such figure")

    def quoted(against):
        return f"**{against[0].ratio:.2f}{TIMES}\0{against[0].peer}**"

    matmul, attention, softmax = (quoted(strongest(peers(_SUITE, name))) for name in ("Matmul", "Attention", "Softmax"))
    launch = " and ".join(map(quoted, peers("host.kernels", "saxpy")))
    own_matmul = quoted(strongest(peers("blocks.cuda", "Matmul, bf16 4096 x 4096 x 4096, B by rows")))
    own_attention = " and ".join(map(quoted, peers("blocks.cuda", "Attention, causal, bf16 64 x 4096 x 128")))
    text = (
        f"On an {sections[_SUITE]['device']}, with bounds checks on, that matmul runs at {own_matmul}, and "
        f"[causal\0attention](examples/blocks/attention/attention.cube) at {own_attention}. "
        f"The library is `.cube` source too: its matmul runs at {matmul}, its attention at {attention} and its softmax "
        f"at {softmax}. The host's time for a launch is {launch}."
    )
    return textwrap.fill(text, 120, break_on_hyphens=False).replace("\0", " ")


def drawn(suite):
    results = []
    for figure, *_ in map(strongest, rows_of(suite)):
        counts, scale = next((counts, scale) for counts, (unit, scale) in UNITS.items() if unit == figure.unit)
        # The chart takes an amount of work and times. Here the amount is one of the unit's.
        (dtype, size), peers = figure.detail.split(" ", 1), {figure.peer: 1 / figure.theirs}
        results.append(
            Result(figure.name, figure.name, size, dtype, counts, scale, MEASURED, "", 1 / figure.ours, peers)
        )
    versions = suite["versions"]
    peers = f"PyTorch {versions['torch']} on the same GPU"
    return chart.draw(Report(versions["cubec"], suite["date"], "cuda", suite["device"], peers, _SUITE_ROUNDS, results))


def published(sections):
    """The text of each file that shows figures."""

    def part(found):
        special = {"headlines": headlines, "machines": machines}.get(found[2])
        return f"{found[1]}{special(sections) if special else table(sections, found[2].split())}\n{found[3]}"

    pages = ROOT / "README.md", ROOT / "docs/performance.md"
    texts = {page: _PART.sub(part, page.read_text(encoding="utf-8")) for page in pages}
    return texts | {ROOT / "docs/bench.svg": drawn(sections[_SUITE])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="results files of other runs")
    paths = [RESULTS, *parser.parse_args().files]
    try:
        sections = dict(sorted({name: each for path in paths for name, each in figures.load(path).items()}.items()))
        texts = published(sections)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    figures.save(RESULTS, sections)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    for name, section in sections.items():
        for error in section["errors"]:
            print(f"{name} lacks figures, since it failed: {error}")
        for figure in (Figure(**each) for each in section["figures"]):
            if figure.misses_bar:
                print(figure)


if __name__ == "__main__":
    main()
