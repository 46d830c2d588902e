"""Each script in examples/ checks its own result, so running it on each device is the test."""

import ast
import re
import runpy
import sys

import pytest
from support.paths import EXAMPLE_SOURCES, EXAMPLES

from cubec.cli import main

SCRIPTS = [script for source in EXAMPLE_SOURCES for script in sorted(source.parent.glob("*.py"))]
BLOCK_SOURCES = sorted(EXAMPLES.glob("blocks/*/*.cube"))
SCRIPTS += sorted({source.with_name(f"{source.parent.name}.py") for source in BLOCK_SOURCES})
# Options for the scripts that would take long.
SMALL = {"path_tracer": "--size 32 18 --samples 2"}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.parent.name}-{path.stem}")
@pytest.mark.in_turn
def test_example_matches_numpy(script, device, tmp_path, monkeypatch, capsys):
    if "from PIL" in script.read_text(encoding="utf-8"):
        pytest.importorskip("PIL")
    monkeypatch.setenv("CUBEC_DEVICE", device)
    monkeypatch.setattr(sys, "argv", [str(script), *SMALL.get(script.stem, "").split()])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "NumPy" in printed
    assert device in printed


@pytest.mark.parametrize("file", EXAMPLE_SOURCES + BLOCK_SOURCES, ids=lambda path: path.name)
def test_a_script_runs_each_kernel_file(file):
    assert any(file.name in script.read_text(encoding="utf-8") for script in SCRIPTS if script.parent == file.parent)


def code_lines(text, comment):
    return sum(bool(line.strip()) and not line.strip().startswith(comment) for line in text.splitlines())


@pytest.mark.parametrize("file", BLOCK_SOURCES, ids=lambda path: path.name)
def test_no_block_kernel_has_more_lines_than_its_twin(file):
    """Ours counts with its attributes and imports. A twin counts with what it calls, but without its host code."""
    source, twin = (each.read_text(encoding="utf-8") for each in (file, file.with_name("twin.py")))
    functions = {node.name: node for node in ast.parse(twin).body if getattr(node, "decorator_list", None)}
    pattern = r"(?ms)^(?:#\[[^\n]*\n)+kernel fn (\w+).*?^}$"
    kernels, rest = list(re.finditer(pattern, source)), re.sub(pattern, "", source)
    assert kernels and "kernel fn" not in rest
    for kernel in kernels:
        names = {f"{kernel[1]}_kernel"}
        names |= {getattr(node, "id", None) for node in ast.walk(functions[f"{kernel[1]}_kernel"])} & functions.keys()
        spans = [(functions[name].decorator_list[0].lineno - 1, functions[name].end_lineno) for name in names]
        theirs = "\n".join(line for start, end in spans for line in twin.splitlines()[start:end])
        assert code_lines(kernel[0] + rest, "//") <= code_lines(theirs, "#"), kernel[1]


@pytest.mark.parametrize("file", BLOCK_SOURCES, ids=lambda path: path.name)
def test_the_block_kernels_are_clean(file, capsys):
    assert (main(["check", str(file)]), *capsys.readouterr()) == (0, "", "")
