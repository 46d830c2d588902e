"""The Pygments lexer and the TextMate grammar follow the compiler's grammar and its builtins."""

import json
import os
import shutil
import subprocess
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from pygments.token import Comment, Error, Keyword, Name, Number, String
from support.paths import ROOT, SUPPORT

from cubec.compiler import types
from cubec.compiler.check import block_access, builtins, declared, impls, iteration, kernels, methods, paths
from cubec.compiler.check.modules import PRELUDE
from cubec.compiler.syntax import tables
from cubec.editor import vocabulary
from cubec.editor.vocabulary import by_name

EXTENSION = ROOT / "editors/vscode"
TOOLS = SUPPORT / "editing"
FOLDERS = ("benchmarks", "examples", "library", "tests")
# Each kind of token, as Pygments and as TextMate name it.
KINDS = {
    "error": ([Error], ("invalid",)),
    "comment": ([Comment, String.Doc], ("comment",)),
    "string": ([String], ("string",)),
    "number": ([Number], ("constant.numeric",)),
    "type": ([Keyword.Type], ("support.type",)),
    "keyword": ([Keyword], ("keyword.control", "keyword.other", "storage", "constant.language", "variable.language")),
    "value": ([Name.Constant], ("support.constant",)),
    "function": ([Name.Builtin], ("support.function",)),
}


def node(script, *words, given=None):
    if not shutil.which("node"):
        pytest.skip("missing driver: node")
    done = subprocess.run(["node", TOOLS / script, *words], input=given, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def with_pygments(texts):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lexer = EntryPoint("cube", project["entry-points"]["pygments.lexers"]["cube"], "pygments.lexers").load()()
    assert "cube" in lexer.aliases and "*.cube" in lexer.filenames

    def kind(token):
        return next((name for name, (tokens, _) in KINDS.items() if any(token in each for each in tokens)), None)

    return [[(kind(token), piece) for token, piece in lexer.get_tokens(text)] for text in texts]


def with_textmate(texts):
    modules = Path(os.environ.get("CUBEC_DAWN_DIR", ""), "node_modules").absolute()
    if not (modules / "vscode-textmate").is_dir():
        pytest.skip("missing driver: a TextMate engine (the npm package `vscode-textmate` in $CUBEC_DAWN_DIR)")

    def kind(scope):
        return next((name for name, (_, scopes) in KINDS.items() if scope.startswith(scopes)), None)

    found = node("textmate.cjs", modules, EXTENSION / "cube.tmLanguage.json", given=json.dumps(texts))
    return [[(kind(scope), piece) for scope, piece in tokens] for tokens in found]


@pytest.fixture(params=[with_pygments, with_textmate])
def highlight(request):
    """For each text, its tokens as (kind, text)."""
    return request.param


def of_kind(tokens, wanted):
    return [piece for kind, piece in tokens if kind == wanted]


def test_every_keyword_and_builtin_is_marked(highlight):
    texts = {each.name: each.pattern.value for each in tables.parser(None).terminals}
    keywords = {text for text in texts.values() if text.isidentifier()} | {texts["SHARED"].partition("(")[0]}
    assert keywords == vocabulary.KEYWORDS
    wanted = {
        "keyword": keywords,
        "type": {*declared.TYPE_NAMES, *impls.BUILTIN_TRAITS, *PRELUDE, "Self"},
        "value": {*paths.BUILTIN_VALUES, "Some", "None"},
        "function": paths.BUILTIN_FUNCTIONS,
    }
    cases = [(kind, word) for kind, words in wanted.items() for word in sorted(words)]
    found = highlight([word + (" fn" if kind == "keyword" else "(") for kind, word in cases])
    assert [tokens[0] for tokens in found] == cases


def test_the_textmate_grammar_lists_no_other_word():
    patterns = json.loads((EXTENSION / "cube.tmLanguage.json").read_bytes())["patterns"]
    lists = [each["match"][5:].partition(")")[0] for each in patterns if each.get("match", "").startswith(r"\b(?:")]
    known = {*vocabulary.KEYWORDS, *declared.TYPE_NAMES, *impls.BUILTIN_TRAITS, *paths.BUILTIN_VALUES, *PRELUDE}
    others = {word for each in lists for word in each.split("|")} - known - paths.BUILTIN_FUNCTIONS
    assert others == {"Self", "Some", "None"}


def test_every_file_of_the_repository_has_no_error_token(highlight):
    files = [file for folder in FOLDERS for file in sorted((ROOT / folder).rglob("*.cube"))]
    # Without the programs that are wrong on purpose.
    files = [file for file in files if "mistakes" not in file.name and "diagnostics" not in file.parts]
    found = highlight([file.read_text(encoding="utf-8") for file in files])
    assert len(files) > 50
    assert {
        str(file): wrong for file, tokens in zip(files, found, strict=True) if (wrong := of_kind(tokens, "error"))
    } == {}


def test_tokens_end_where_the_compiler_ends_them(highlight):
    numbers, names, prose, stray = highlight(
        [
            "for i in 0..4 { 1.max(2) + 1.5e-3f32 + 0xFFu8 + 1_000. + x2 }",
            "let shared = kernel.mod + iffy + größe + f32x + x.min(min); shared tile: u8; 'outer: loop {}",
            '/* a /* b */ if */ let "if \\" //" // "else\n"open\nwhile',
            "a $ b",
        ]
    )
    assert of_kind(numbers, "number") == ["0", "4", "1", "2", "1.5e-3f32", "0xFFu8", "1_000."]
    assert [piece for kind, piece in names if kind] == ["let", "shared", "u8", "loop"]
    assert of_kind(prose, "keyword") == ["let", "while"]
    assert "".join(of_kind(prose, "comment")) == '/* a /* b */ if */// "else'
    assert of_kind(stray, "error") == ["$"]


def test_every_builtin_has_a_description():
    assert set(by_name(vocabulary.FUNCTIONS)) == paths.BUILTIN_FUNCTIONS
    assert set(by_name(vocabulary.VALUES)) == paths.BUILTIN_VALUES
    assert set(by_name(vocabulary.TYPES)) == set(declared.TYPE_NAMES)
    assert set(by_name(vocabulary.TRAITS)) == set(impls.BUILTIN_TRAITS)
    assert set(by_name(vocabulary.TARGET_FIELDS)) == set(builtins.TARGET_FIELDS)
    assert set(by_name(vocabulary.LAUNCH_KEYS)) == set(kernels.LAUNCH_KEYS)
    assert set(by_name(vocabulary.BLOCK_ACCESS)) == set(block_access.METHODS)
    iterators = by_name(vocabulary.ITERATORS | vocabulary.ITERATOR_METHODS)
    assert set(iterators) == {*iteration.ADAPTERS, "sum", "product", "count"}
    item = types.Hole("T")
    containers = types.Array(item, 2), types.Buffer(item), types.Tensor(item), types.Atomic(item), types.Line(item, 2)
    for type_ in *containers, types.Block(item, 2, 2), types.UNIT, types.TARGET:
        # The library has `get`.
        assert set(by_name(vocabulary.methods(type_))) - {"get"} == set(methods._builtin_methods(type_)), type_


def test_the_extension_starts_the_server_and_names_files_that_exist():
    contributes = json.loads((EXTENSION / "package.json").read_bytes())["contributes"]
    (language,), (grammar,) = contributes["languages"], contributes["grammars"]
    assert json.loads((EXTENSION / grammar["path"]).read_bytes())["scopeName"] == grammar["scopeName"]
    assert json.loads((EXTENSION / language["configuration"]).read_bytes())["comments"]["lineComment"] == "//"
    assert node("vscode.cjs", EXTENSION) == [
        "start cubec lsp",
        "stop cubec lsp",
        "start /my project/.venv/bin/cubec lsp",
        "stop /my project/.venv/bin/cubec lsp",
        '"absent lsp" did not start. Install cubec, and set cubec.path to its command.',
    ]
