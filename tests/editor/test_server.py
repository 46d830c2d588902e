"""`cubec lsp`, as an editor meets it."""

import re

import pytest
from support.editing.client import Editor, lsp

from cubec.compiler.check.modules import LIBRARY
from cubec.editor.documents import Documents
from cubec.editor.queries import completions, symbol_at

SHAPES = """\
//! Plane figures.

/// Anything with an area.
pub trait Shape {
    const SIDES: u32;
    /// In square units.
    fn area(&self) -> f32;
}

pub struct Circle {
    /// From the centre.
    radius: f32,
    tag: (u8, bool),
}

impl Circle {
    /// Of radius one.
    pub fn unit() -> Circle { Circle { radius: 1.0, tag: (0, true) } }
    pub fn doubled(&self) -> Circle { Circle { radius: 2.0 * self.radius, ..*self } }
    fn secret(&self) -> f32 { 0.0 }
}

impl Shape for Circle {
    const SIDES: u32 = 0;
    fn area(&self) -> f32 { 3.0 * self.radius * self.radius }
}

pub enum Fill { Empty, Solid { shade: f32 } }
fn hidden() {}
"""
USE = "use shapes::{Circle, Fill, Shape};\n"


def in_kernel(body, end="\n}\n"):
    parameters = "x: &Tensor<Line<F>>, out: &mut Array<f32>, counts: &mut Array<Atomic<u32>>, v: &View<f32, (i32, i32)>"
    return f"{USE}#[launch(over = v.shape())]\nkernel fn main<F: Float>({parameters}) {{\n    {body}{end}"


def in_blocks(body):
    parameters = "x: &mut Tensor<f16>, comptime n: usize = x.shape(1)"
    start = "let row = x.load::<2, 8>(POS);"
    return f"#[launch(over = x.shape(), block = (2, 8))]\nkernel fn main({parameters}) {{\n{start}\n{body}\n}}"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my kernels é")
    (folder / "shapes.cube").write_text(SHAPES)
    editor = Editor(folder)
    yield editor
    editor.quit()


@pytest.fixture
def editor(running):
    yield running
    for uri in list(running.texts):
        running.close(uri)


def test_diagnostics_follow_the_unsaved_text(editor):
    editor.write(text := in_kernel("let n = 1i32;\n    out[0] = out[1] + n;"))
    (found,) = editor.diagnostics()
    assert editor.marked(text, found.range) == "out[0] = «out[1] + n»;"
    assert found.message.startswith("cannot add `f32` and `i32`\nhelp: write `n as f32`")
    assert found.severity == lsp.DiagnosticSeverity.Error
    editor.write(text := in_kernel("let n = ;"))
    assert [editor.marked(text, each.range) for each in editor.diagnostics()] == ["let n = «;»"]
    editor.write("use std::activation::gelu;\n" + in_kernel("out[0] = Circle::unit().area();"))
    assert editor.diagnostics() == []
    editor.write("kernel fn root<N: Numeric>(x: &mut Array<N>) { x[0] = sqrt(x[0]); }")
    assert [each.severity for each in editor.diagnostics()] == [lsp.DiagnosticSeverity.Warning]
    editor.close(editor.uri("main.cube"))
    assert editor.diagnostics() == []


def test_an_import_is_read_from_the_editor_and_then_from_the_disk(editor):
    editor.write(text := "use std::activation::gelu;\nuse gains::LOUD;\nconst A: f32 = LOUD;")
    assert "there is no file" in editor.diagnostics()[0].message
    editor.write("pub const LOUD: f32 = 2.0;", "gains.cube")
    editor.diagnostics(until=lambda found: not found)
    editor.write(gains := "\npub const LOUD: f32 = 2.0 +;", "gains.cube")
    (found,) = editor.diagnostics(until=bool)
    assert editor.marked(text, found.range) == "«use gains::LOUD»;"
    assert found.message == "in gains.cube: expected an expression, found `;`"
    place = found.related_information[0].location
    assert place.uri == editor.uri("gains.cube") and editor.marked(gains, place.range).endswith("+«;»")

    file = editor.folder / "gains.cube"
    file.write_text("pub const LOUD: f32 = 2.0;")
    editor.close(editor.uri("gains.cube"))
    editor.diagnostics(until=lambda found: not found)
    file.unlink()
    deleted = lsp.FileEvent(file.as_uri(), lsp.FileChangeType.Deleted)
    editor.client.workspace_did_change_watched_files(lsp.DidChangeWatchedFilesParams([deleted]))
    assert "there is no file" in editor.diagnostics(until=bool)[0].message


def test_a_document_that_is_no_file_is_served(editor):
    place = editor.definition(USE + "const A: f32 = 1.0;\nconst B: u8 = §A;", "untitled:Untitled-1")
    assert (place.uri, place.range.start.line) == ("untitled:Untitled-1", 1)
    assert [each.message.split("\n")[0] for each in editor.diagnostics("untitled:Untitled-1")] == [
        "expected `u8`, found `f32`"
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8", "utf-32"])
def test_positions_hold_with_a_bom_crlf_and_wide_characters(tmp_path, encoding):
    editor = Editor(tmp_path, encoding)
    on_disk = "/* 😀 */ pub const π: f32 = 3.0;\r\n"
    (tmp_path / "maths.cube").write_bytes(on_disk.encode("utf-8-sig"))
    text = (
        "\ufeff/* 漢😀 */ const größe: u8 = 1; use maths::π;\r\n// \f \u2028 \x85\r\n"
        "\t/* 😀😀 é */ const A: f32 = π + größe;\r\n"
    )
    assert "«größe»: u8" in editor.marked(text, editor.definition(text.replace("+ g", "+ §g")).range)
    assert "«π»: f32" in editor.marked(on_disk, editor.definition(text.replace("= π", "= π§")).range)
    assert editor.hover(text.replace("::π", "::§π")) == "```cube\npub const π: f32 = 3.0\n```"
    assert editor.marked(text, editor.diagnostics()[0].range).endswith("= «π + größe»;")
    editor.quit()


HOVERS = [
    (in_kernel("Circle::un§it();"), "pub fn unit() -> Circle", "Of radius one."),
    (in_kernel("let c = Circle::unit();\n    c.doubled().rad§ius;"), "radius: f32", "From the centre."),
    (in_kernel("let §c = Circle::unit();"), "let c: Circle", ""),
    (in_kernel("let mut §i = 0;\n    i += UNIT_POS;"), "let mut i: usize", "With"),
    (in_kernel("let row = x[0, 1];\n    let wrong = nothing;\n    §row"), "let row: Line<f32, 4>", "F = f32"),
    (in_kernel("let (i, §j) = POS;"), "let j: i32", ""),
    (in_kernel("let th§ird = 1.0 / 3.0; third as f64;"), "let third: f64", ""),
    (in_kernel("comptime for n in 0..2u8 { §n; }"), "let n: u8", ""),
    (in_kernel("shared tile: [f32; CUBE_DIM];\n    §tile[0];"), "shared tile: [f32; CUBE_DIM]", ""),
    (in_kernel("o§ut[0] = 1.0;"), "out: &mut Array<f32>", ""),
    (in_kernel("let a = 1 as §F;"), "F: Float", ""),
    (in_kernel("let max = 1.0; ma§x(max, 2.0);"), "fn max<T: Numeric>(x: T, y: T) -> T", "The larger"),
    (in_kernel("UNIT§_POS_Y;"), "UNIT_POS_Y: usize", "in its cube, along y"),
    (in_kernel("counts[0].fetch_§add(1);"), "fn fetch_add(&mut self, value: T) -> T", "old value"),
    (in_kernel("Fill::So§lid { shade: 1.0 };"), "Solid { shade: f32 }", ""),
    (USE + "fn f<S: Shape>(s: S) -> f32 { s.ar§ea() }", "fn area(&self) -> f32", "In square units."),
    (USE + "fn f(s: &impl Sha§pe) {}", "pub trait Shape", "Anything with an area."),
    (USE + "fn f(fill: F§ill) {}", "pub enum Fill { Empty, Solid { shade: f32 } }", ""),
    (USE + "fn f(a: Option<u8>) -> u8 { match a { Some(n) => §n, None => 0 } }", "let n: u8", ""),
    (USE + "fn f(a: Option<u8>) -> u8 { match a { Some(n) => n, No§ne => 0 } }", "None", ""),
    (in_blocks("let §sums = row @ row.t();"), "let sums: Block<f32, 2, 2>", ""),
    (in_blocks("row §@ row.t();"), "Block<T, R, K> @ Block<T, K, C> -> Block<S, R, C>", "matrix product"),
    (in_blocks("row.t().row_§max();"), "fn row_max(self) -> Block<T, R, 1>", "each row"),
    (in_blocks("x.sto§re(row, POS);"), "fn store(&mut self, block: Block<T, R, C>, origin)", "dropped"),
    (in_blocks("io§ta::<1, 2>();"), "fn iota<const R: usize, const C: usize>() -> Block<usize, R, C>", "from 0"),
    (in_blocks("").replace("block", "blo§ck"), "block = sizes", "a whole cube"),
    (in_blocks("").replace("= x.shape(1)", "= §x.shape(1)"), "x: &mut Tensor<f16>", ""),
    ("use sha§pes::Circle;", "mod shapes", "Plane figures."),
    ("struct A; impl A { fn f(&mut self) { se§lf; } }", "&mut self", ""),
    ("fn f(\n    /// How many.\n    comptime n: u8 = 4,\n) { §n; }", "comptime n: u8 = 4", "How many."),
    (
        "/// Fills.\n#[launch(units = 1)]\nkernel fn §f(a: [u8; 2]) {}",
        "#[launch(units = 1)]\nkernel fn f(a: [u8; 2])",
        "Fills.",
    ),
]


@pytest.mark.parametrize(("text", "signature", "summary"), HOVERS, ids=[each[1] for each in HOVERS])
def test_hover(editor, text, signature, summary):
    code, _, rest = editor.hover(text).partition("\n```")
    assert code == "```cube\n" + signature and summary in rest


def test_there_is_nothing_at_a_comment_an_unknown_name_or_past_the_end(editor):
    for text in "// Cir§cle", in_kernel("noth§ing;"), "§":
        assert editor.hover(text) is None and editor.definition(text) is None
    far = lsp.HoverParams(editor.write("fn f() {}")[0], lsp.Position(9, 99))
    assert editor.wait(editor.client.text_document_hover_async(far)) is None


DEFINITIONS = [
    ("fn f(a: u8) {\nlet a = a;\n{ let a = 2; }\nlet a = §a; }", "main.cube", "let «a» = a;"),
    ("fn f() { let g = 1;\nfn inner() { §g(); } }\nfn g() {}", "main.cube", "fn «g»() {}"),
    ("#[launch(units = §x.len())]\nkernel fn k(x: &Array<u8>) {}", "main.cube", "kernel fn k(«x»: &Array<u8>) {}"),
    ("use shapes::Circle as Disc;\nfn f(c: Di§sc) {}", "shapes.cube", "pub struct «Circle» {"),
    ("use shapes::{Missing, Circle};\nfn f() { Circle { rad§ius: 1.0 } }", "shapes.cube", "«radius»: f32,"),
    ("use shapes;\nconst A = shapes::Circle::SI§DES;", "shapes.cube", "const «SIDES»: u32 = 0;"),
    ("use shapes::*;\nfn f<S: Shape>() { S::SI§DES; }", "shapes.cube", "const «SIDES»: u32;"),
    ("use std::activation::ge§lu;", "activation.cube", "pub fn «gelu»"),
    ("use std::matmul::ri§ng;", "ring.cube", "«»//!"),
    ("fn f() { std::activation::ge§lu(1.0); }", "activation.cube", "pub fn «gelu»"),
    ("struct A; impl Lay§out for A {}", "view.cube", "pub trait «Layout» {"),
    (in_kernel("v.read_§or((0, 0), 1.0);"), "view.cube", "pub fn «read_or»"),
    (in_kernel("Some(1).unwrap§_or(2);"), "option.cube", "pub fn «unwrap_or»"),
]


@pytest.mark.parametrize(("text", "file", "line"), DEFINITIONS, ids=[each[2] for each in DEFINITIONS])
def test_definition(editor, text, file, line):
    place = editor.definition(text)
    path = next(each for each in (editor.folder / file, *LIBRARY.resolve().rglob(file)) if each.as_uri() == place.uri)
    assert editor.marked(editor.texts.get(place.uri) or path.read_text(encoding="utf-8"), place.range).startswith(line)


def test_a_file_of_the_library_is_no_mistake_and_leads_further(editor):
    file = LIBRARY.resolve() / "tma.cube"
    text = file.read_text(encoding="utf-8")
    assert "#[primitive" in text
    editor.write(text, file)
    assert editor.diagnostics(file) == []
    file = LIBRARY.resolve() / "view.cube"
    place = editor.definition(
        file.read_text(encoding="utf-8").replace("layout.to_source(", "layout.to_§source(", 1), file
    )
    assert place.uri == file.as_uri() and "fn «to_source»" in editor.marked(editor.texts[place.uri], place.range)


# A text, some names that it offers, and some that it does not.
COMPLETIONS = [
    (
        in_kernel("let a = 1;\n    { let b = 2; }\n    §\n    let c = 3;"),
        "a out F Circle UNIT_POS plane_sum let",
        "b c",
    ),
    (in_kernel("for i in 0..4 { let a = max(i, §", end=""), "i x sqrt Some", "a"),
    (in_kernel("let a = \n    let b = 1e;\n    if b > § \n"), "a b", ""),
    (in_kernel('print("open\n    let a = $ 1;\n    a§'), "a", ""),
    ("fn f(a: u8) { if a {\n\nfn g(b: u8) { in§ }\nfn h() {}", "b f g h", "a"),
    ("fn f<T>(a: u8, b: &§", "T f32 Array View", "a sqrt let"),
    (in_kernel("x.§"), "shape stride lines view", "fetch_add sum load"),
    (in_kernel("x[0, 0].§\n    let a = 1;"), "sum exp lanes", "count_ones"),
    (in_kernel("if counts[0].fe§"), "fetch_add load", "len"),
    (in_kernel("v.slice((0, 0), (1, 1)).§"), "read_or in_bounds", "source scaled"),
    (
        in_kernel("let c = Circle::unit();\n    wrong(1);\n    nothing(1, c.§"),
        "radius area doubled",
        "secret unit SIDES",
    ),
    (in_kernel("let c = Circle::unit().tag;\n    c.§"), "0 1", "2"),
    (in_kernel("comptime if false { for (i, item) in out.iter().enumerate() { item.§ } }"), "sqrt", "count_ones"),
    (in_kernel("let Some(c) = Some(Circle::unit()) else { return; };\n    c.§"), "radius", ""),
    (in_kernel("for i in (0..4).§"), "step_by rev", "len"),
    (in_kernel("TARGET.§"), "has max_plane_dim", ""),
    (in_kernel("F::§"), "MAX EPSILON PI", "splat"),
    (in_kernel("Line::<f32, 4>::§"), "splat new", "MAX"),
    (in_kernel("Circle::§"), "unit SIDES area", "secret radius"),
    (in_kernel("let c = Circle { §"), "radius tag", "area"),
    (in_kernel("match Fill::Empty { Fill::§"), "Empty Solid", "Circle"),
    (in_kernel("match Fill::Empty { Fill::Solid { sh§ } => {} }"), "shade", "Empty"),
    (USE + "fn f<S: Shape>(s: &S) { s.§ }", "area", "radius SIDES"),
    (
        USE + "trait Solid: Shape { fn depth(&self) -> f32;\n    fn volume(&self) -> f32 { self.§",
        "area depth",
        "radius",
    ),
    ("impl Nothing for u8 {}\nstruct A { n: u8 }\nimpl A {\n    fn g(&self) {}\n    fn f(&self) { self.§", "n f g", ""),
    ("#[launch(units = x.§\nkernel fn k(x: &Array<u8>) {}", "len", "shape"),
    ("#[launch(cubes = 1, §", "cube_dim", "fn"),
    ("#[launch(over = (x.shape(0), 2), §", "block stages", "fn"),
    (in_blocks("x.§"), "load load_or store add shape", "row_sum"),
    (in_blocks("(row * 2.0).§"), "t row_sum column_argmax exp powi", "lanes count_ones splat"),
    (in_blocks("Block::<f32, 2, n>::§"), "splat", "new"),
    (in_blocks("§"), "row iota map Block", ""),
    ("fn f<T: Float>(b: Block<T, 2, 2>) { b.§ }", "t row_cumsum", "load"),
    ("#[§", "launch require", "fn"),
    ("use §", "std shapes", "main sqrt"),
    ("use std::§\nfn f() {}", "activation matmul tile", "shapes"),
    ("use std::matmul::§", "ring hopper", "tile"),
    ("use shapes::{Circle, §", "Shape Fill", "hidden"),
    ("use shapes::Fill::§", "Empty Solid", ""),
    ("fn f() { std::activation::§ }", "gelu", "f"),
    ("fn f() {}\nker§", "kernel struct", "let"),
]


@pytest.mark.parametrize(("text", "offered", "absent"), COMPLETIONS, ids=[each[1] for each in COMPLETIONS])
def test_completion(editor, text, offered, absent):
    found = set(editor.completion(text))
    assert (set(offered.split()) - found, set(absent.split()) & found) == (set(), set())


def test_completion_describes_and_orders_and_keeps_quiet(editor):
    area = editor.completion(USE + "fn f(s: impl Shape) { s.§ }", trigger=".")["area"]
    assert (area.detail, area.documentation.value) == ("fn area(&self) -> f32", "In square units.")
    found = editor.completion("const A = 1;\nfn f(z: u8) { § }")
    assert found["z"].sort_text < found["A"].sort_text < found["abs"].sort_text
    for body in "// §", "/* § */", 'print("§")', "let §", "1.§", "let a = 1§":
        assert editor.completion(in_kernel(body)) == {}, body
    assert editor.completion(in_kernel("let a:§"), trigger=":") == {}
    assert editor.completion(in_kernel("for i in 0..§"), trigger=".") == {}


def test_a_file_is_served_at_each_point_of_typing_it(editor):
    text = (
        "use shapes::{Circle, Fill::*};\n#[launch(units = y.lines())]\n"
        "kernel fn k<const N: usize>(y: &mut Array<Line<f32, N>>, c: Circle) {\n"
        "    'a: for (i, v) in y.iter().enumerate() {\n"
        "        let p = match Empty { Solid { shade } if shade > 0.5e-1 => [c.tag.0; 2], _ => break 'a };\n"
        '        #[unroll] for j in 0..=N { print("{}", p[j] as f32); } /* done */\n    }\n}\n'
    )
    for token in re.finditer(r"\w+|\S", text):
        typed = text[: token.end()] + "§"
        offered = editor.completion(typed)
        editor.hover(typed + text[token.end() + 3 :])
        if token[0] == "(" and "{\n" in typed and text[token.end()] in 'i)"' and "for (§" not in typed:
            assert {"y", "c", "N"} <= set(offered), typed
    editor.write(text)
    assert editor.diagnostics() == []


def test_deep_nesting_is_a_diagnostic(editor):
    text = f"fn f(a: u8) -> u8 {{ {'-(' * 3000}§a{')' * 3000} }}"
    assert editor.hover(text) == "```cube\na: u8\n```"
    assert "nest more than" in editor.diagnostics()[0].message


@pytest.mark.parametrize("module", ["tensor", "view", "option"])
def test_unsaved_edits_may_take_from_the_library_what_the_compiler_needs(tmp_path, module):
    text = "kernel fn k(x: &Tensor<f32>, v: &View<f32, usize>) { let a = Some(v[0]); let b = x.view(a); x.len(); }"
    documents = Documents({(path := tmp_path / "k.cube"): text, (LIBRARY / f"{module}.cube").resolve(): "fn f() {}"})
    assert symbol_at(documents, path, text.index("b ="), with_type=True)[0].name == "b"
    assert "b" in [each.name for each in completions(documents, path, text.index("x.len"))]
    for word in "len", "Some":
        completions(documents, path, text.index(word))
