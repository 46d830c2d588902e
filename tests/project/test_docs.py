"""Every code block in the docs runs, and every link leads somewhere. A page's blocks run in order, in a scratch folder.

rust     With `// name.cube` as its first line, it is saved for a later block. Otherwise it quotes an example that the
         page links to, and `// ...` stands for what it leaves out.
toml     Quotes a plan that the page links to.
python   Runs on the interpreter, in the page's one namespace.
text     Is part of what the Python blocks have printed since the last such block.
sh       Each line runs in bash, beside a copy of examples/, unless NOT_RUN has it.
console  A command after `$ `, and all of its output.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.paths import EXAMPLE_SOURCES, EXAMPLES, ROOT, TESTS

from cubec import cli
from cubec.cli.bench.cases import CASES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")

# These tests take the block from the page, and have the tools for it.
RUN_ELSEWHERE = {
    ("export.md", "cpp"): ("compiler/export/test_cpp.py", 'documented("cpp")'),
    ("export.md", "js"): ("compiler/export/test_js.py", 'documented("js")'),
    ("editors.md", "ipython"): ("editor/test_notebook.py", "docs/editors.md"),
}
# How such a command starts, and why. What it names is still checked.
NOT_RUN = {
    "make ": "installs packages, and runs this suite",
    "pip install ": "installs packages",
    "npm install ": "installs packages",
    "code ": "needs VS Code",
    "pytest ": "is part of this suite",
    "torchrun ": "test_distributed.py runs it",
    "cubec bench ": "measures for minutes; test_bench.py runs it small",
    "python benchmarks/": "measures a GPU",
    "python scripts/": "runs for minutes",
    "python examples/gpt2/": "needs the whole model; test_gpt2.py runs it with a tiny one",
}


def read(path):
    return path.read_text(encoding="utf-8")


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())(test)


def shell(script):
    # Neither command need be on PATH.
    prelude = 'python() { "$PYTHON" "$@"; }; cubec() { python -m cubec "$@"; }; set -e; exec 2>&1\n'
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(["bash", "-c", prelude + script], env=environment, stdout=subprocess.PIPE, encoding="utf-8")


def check_names(words, folder):
    """Of a command that is not run."""
    program, *rest = words
    if program == "make":
        assert all(f"\n{target}:" in read(ROOT / "Makefile") for target in rest)
    elif program == "pip":
        extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
        assert set(re.fullmatch(r"\.\[(.*)\]", rest[-1])[1].split(",")) <= set(extras)
    elif program in ("npm", "code"):
        scripts = json.loads(read(folder / "package.json"))["scripts"]
        assert rest[-1] in (scripts if program == "npm" else scripts["package"].split())
    elif program == "cubec":
        assert set(cli._parse(rest).cases) <= set(CASES)
    else:
        (script,) = (word for word in rest if word.endswith(".py"))
        source = read(folder / script)
        options = [word for word in rest[rest.index(script) :] if word.startswith("--")]
        assert program == "pytest" or all(f'"{option}"' in source for option in options)
        assert "-k" not in rest or re.search(rf"def test_\w*{rest[rest.index('-k') + 1]}", source)


def run_commands(text):
    lines, folder = [], ROOT
    for line in text.splitlines():
        words = list(itertools.dropwhile(re.compile(r"[A-Z_0-9]+=").match, shlex.split(line, comments=True)))
        words = shlex.split(re.sub(r"^(python -m |\.venv/bin/)pytest", "pytest", shlex.join(words)))
        if f"{' '.join(words)} ".startswith(tuple(NOT_RUN)):
            check_names(words, folder)
        elif words[0] == "cd":
            folder /= words[1]
        else:
            lines.append(line)
    if lines:
        assert folder == ROOT
        done = shell("\n".join(lines))
        assert done.returncode == 0, done.stdout


def check_quotation(page, text):
    """test_examples.py runs each example."""
    linked = [(page.parent / target).resolve() for target in links(page) if target.endswith(".cube")]
    quoted, *examples = (
        re.sub(r"(?m)^ +", "", each) for each in (text, *(read(file) for file in linked if file in EXAMPLE_SOURCES))
    )
    pattern = ".*".join(map(re.escape, quoted.split("// ...\n")))
    assert any(re.search(pattern, each, re.DOTALL) for each in examples), f"no linked example has\n{text}"


@each_page
def test_each_block_runs(page, tmp_path, monkeypatch, capsys):
    text = read(page)
    blocks = list(BLOCK.finditer(text))
    assert text.count("```") == 2 * len(blocks)
    if re.search(r"(?m)^import .*\btorch\b", text):
        pytest.importorskip("torch", reason="missing driver: PyTorch")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUBEC_DEVICE", "interp")
    # Other tests have a `filters` of their own.
    monkeypatch.setitem(sys.modules, "filters", None)
    del sys.modules["filters"]
    names = {"__name__": "__main__"}
    for at, block in enumerate(blocks):
        language, code = block.groups()
        if language == "rust" and (named := re.match(r"// (\w+\.cube)\n", code)):
            Path(named[1]).write_text(code, encoding="utf-8")
            is_used = any(named[1] in later[2] for later in blocks[at + 1 :])
            assert is_used or code == named[0] + read(*EXAMPLES.glob(f"*/{named[1]}")), f"nothing runs {named[1]}"
        elif language == "rust":
            check_quotation(page, code)
        elif language == "toml":
            assert any(code in read(page.parent / target) for target in links(page) if target.endswith(".toml"))
        elif language == "python":
            # The blank lines make a traceback show the page's own.
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + code, str(page), "exec"), names)
        elif language == "text":
            assert code in capsys.readouterr().out
        elif language == "sh":
            run_commands(code)
        elif language == "console":
            command, _, output = code.removeprefix("$ ").partition("\n")
            assert shell(command).stdout == output
        else:
            assert (page.name, language) in RUN_ELSEWHERE, f"nothing runs\n{block[0]}"
            test, mention = RUN_ELSEWHERE[page.name, language]
            assert mention in read(TESTS / test)


def test_the_tile_example_is_the_file():
    source = read(ROOT / "examples/linear_gelu/linear_gelu.cube")
    assert f"```rust\n// linear_gelu.cube\n{source}```" in read(ROOT / "docs/tiles.md")
    assert source.count("\n") <= 30


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", read(page)))
    return [target for target in re.findall(r"\]\(([^)]*)\)", prose) if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_and_paths_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target in links(page):
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {target}")
        folders = "benchmarks|compiler|editors|examples|library|runtime|scripts|src|tests"
        for path in re.findall(rf"[` ]((?:{folders})/[\w/.*]+)[` ]", BLOCK.sub("", read(page))):
            if not any(ROOT.glob(path.rstrip("/"))):
                broken.append(f"{page.name}: {path}")
    assert not broken, "\n".join(broken)


def test_the_readme_lists_each_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links(ROOT / "README.md"))
