"""The results file, and the docs that are written from it. No test here depends on a time."""

import importlib
import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.paths import ROOT

import cubec


@pytest.fixture
def script(monkeypatch):
    """Imports a module of benchmarks/."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Runs sections as `demo.py` would, and gives the status."""

    def run(*sections, words="", **options):
        monkeypatch.setattr(sys, "argv", ["demo.py", *words.split(), "--json", str(tmp_path / "run.json")])
        with pytest.raises(SystemExit) as ended:
            script("figures").main("", *sections, on_cpu=[each.__name__ for each in sections], **options)
        return ended.value.code

    return run


def test_the_docs_show_the_results_file(script):
    figures = script("figures")
    for path, text in script("publish").published(figures.load(figures.RESULTS)).items():
        assert path.read_text(encoding="utf-8") == text, f"run benchmarks/publish.py to rewrite {path.name}"


def test_each_section_has_one_table(script):
    figures, page = script("figures"), (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    shown = [name for names in re.findall("<!-- figures: (.*?) -->", page) for name in names.split() if "." in name]
    assert len(shown) == len(set(shown)) and set(figures.load(figures.RESULTS)) <= set(shown)
    for file, section in (name.split(".") for name in shown):
        assert re.search(rf"main\(__doc__.*, {section}\b", (ROOT / f"benchmarks/{file}.py").read_text(encoding="utf-8"))


def test_no_other_text_has_a_speed_figure():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]:
        text = re.sub(r"(?s)<!-- figures: .*?<!-- end -->", "", page.read_text(encoding="utf-8"))
        assert not re.findall(r"\d (?:µs|[GT]B/s|[GT]FLOP/s|tokens per second)", text), page.name


def test_a_table_shows_the_strongest_peer(script, run, tmp_path):
    figures = script("figures")

    def work():
        for peer, theirs in ("weak", 100), ("strong", 150), (figures.COPY, 400):
            figures.report("rate", "GB/s", 300, peer, theirs, 2.5)
        for peer, theirs in ("weak", 40), ("strong", 20):
            figures.report("time", "ms", 5, peer, theirs, 0.5, detail="one")
            figures.report("time", "ms", 10, peer, theirs, 0.5, detail="other")
        figures.report("count", "variants", 17, bar=16)

    assert run(work) == 0
    table = script("publish").table(figures.load(tmp_path / "run.json"), ["demo.work"])
    assert table.replace("\N{EN DASH}", "-").splitlines()[2:] == [
        "| rate | 300 GB/s | strong, 150 GB/s | 2.00 | ≥ 2.5, missed |",
        "| time | 5-10 ms | strong, 20 ms | 0.25-0.50 | ≤ 0.5 |",
        "| count | 17 variants |  |  | ≤ 16, missed |",
    ]


def test_a_failure_stops_nothing_else_and_a_run_keeps_the_other_sections(script, run, tmp_path, capsys):
    figures, values = script("figures"), [1, 2, 3]

    def first():
        with figures.attempt("part"):
            raise ValueError("wrong")
        figures.report("a", "ms", values.pop(0))

    def second():
        figures.report("b", "ms", values.pop(0))

    def saved():
        return {name: each["figures"][0]["ours"] for name, each in figures.load(tmp_path / "run.json").items()}

    assert run(first, second) == 1 and saved() == {"demo.first": 1, "demo.second": 2}
    assert "FAILED part: ValueError: wrong" in capsys.readouterr().out
    assert figures.load(tmp_path / "run.json")["demo.first"]["errors"] == ["part: ValueError: wrong"]
    assert run(first, second, words="second") == 0 and saved() == {"demo.first": 1, "demo.second": 3}
    # With no value left, neither gives a figure.
    assert run(first, second) == 1 and saved() == {"demo.first": 1, "demo.second": 3}


def test_cases_can_be_picked_and_their_lines_come_again_last(script, run, capsys):
    figures = script("figures")

    def work():
        for name in filter(figures.is_chosen, "abc"):
            with figures.attempt(name):
                figures.report(name, "ms", {"a": 1, "c": 3}[name])

    assert run(work, words="--cases b c", cases="abc") == 1
    last = capsys.readouterr().out.partition("\n\n")[2]
    assert last.split() == ["c", "3", "ms", "FAILED", "b:", "KeyError:", "'b'"]
    assert run(work, words="--cases d", cases="abc") == 2


@pytest.fixture
def block_cases(script):
    pytest.importorskip("torch")
    return script("block_cases")


def small_trial(block_cases, case):
    sizes = {"rows": 70, "columns": 301, "classes": 301, "depth": 72, "tokens": 3, "size": 32}
    sizes |= {"heads": 4, "key_heads": 2, "length": 150, "window": 40, "sequences": 2, "longest": 64}
    small = replace(case, sizes={name: sizes.get(name, size) for name, size in case.sizes.items()})
    return block_cases.Trial(small, cubec.device("interp"))


def test_each_block_case_passes_its_check_and_a_wrong_result_does_not(block_cases):
    for case in block_cases.CASES.values():
        trial = small_trial(block_cases, case)
        results = [each.clone() for each in trial.checked(trial.ours())()]
        assert trial.rate(1.0) > 0
        for at, name in enumerate(trial.outputs):
            wrong = [each * (1.05 if index == at else 1) for index, each in enumerate(results)]
            with pytest.raises(AssertionError, match=f"`{name}` is wrong"):
                trial.checked(wrong.copy)


def test_a_block_case_takes_other_settings(block_cases, monkeypatch):
    texts, compile_text = [], cubec.compile
    monkeypatch.setattr(cubec, "compile", lambda text: texts.append(text) or compile_text(text))
    trial = small_trial(block_cases, block_cases.CASES["capped_attention"])
    trial.checked(trial.ours(m=64, cube_dim=128, stages=3))
    assert re.findall(r"cube_dim = 128, stages = 3\)\]\nkernel fn (\w+)", texts[0]) == ["capped_attention"]
    with pytest.raises(cubec.LaunchError, match="absent"):
        trial.ours(absent=1)()


@pytest.mark.parametrize("text", ["notes", "[]", json.dumps({"format": 1, "results": []})])
def test_another_file_is_left_alone(text, run, tmp_path):
    (tmp_path / "run.json").write_text(text)
    assert run(print) == 2 and (tmp_path / "run.json").read_text() == text


def test_a_sweep_counts_what_the_device_loads(script):
    variants, device = script("variants"), SimpleNamespace(load=lambda source: source * 2)
    loads = variants.watch_loads(device)
    assert (device.load("a"), device.load("b"), len(loads)) == ("aa", "bb", 2)
    x = np.ones((9, 4), "f4")
    variants.check("softmax", x / 4, [x], 1e-6)
    with pytest.raises(AssertionError, match="relative error"):
        variants.check("softmax", x / 3, [x], 1e-6)
