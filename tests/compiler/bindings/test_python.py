"""`cubec bindings`: the module that it writes, as Python and mypy see it."""

import importlib
import importlib.util
import inspect
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.paths import EXAMPLES
from support.tile_references import PLANS, TILES

import cubec
from cubec.cli import generated, main
from cubec.compiler import pipeline
from cubec.compiler.host import tailoring
from cubec.compiler.targets import default_target
from cubec.runtime.storage import cache

EXAMPLE = EXAMPLES / "bindings"
TEXT = 'a \\n \\N{x} \\ """ \'\'\' {{ 7 * 7 }} {% x %} é 漢 \0 \x1b \u202e \u2028 %s """"'
# Names that Python reserves, that the module itself uses, or that hide each other.
AWKWARD = f"""
//! # coding: ascii
/*
# mypy: ignore-errors
*/
use std::quant::Format;
use shapes::{{Circle, Circle as Round, scale as tuple}};
type Floats = Both<f32>;
const ORIGIN: (Circle, f32) = (Circle {{ radius: 2 }}, -f32::INFINITY);
struct Both<T: Numeric>(T, T);
struct class {{ from: i32, float: f32, _items: i32, __x: i32, Circle: Circle, definition: &Array<i32> }}
enum Shape {{ Circle(Circle), None, True {{ self_: i32, def: i32 }} }}
struct Rows {{ columns: usize }}
impl Layout for Rows {{
    type Coords = (usize, usize);
    type Source = usize;
    fn to_source(&self, pos: (usize, usize)) -> usize {{ pos.0 * self.columns + pos.1 }}
    fn shape(&self) -> (usize, usize) {{ (2, self.columns) }}
}}

/// {TEXT}
#[launch(units = 1)]
#[require(lambda >= 0, "/// no doc ]")]
/** Second
 * part. */
// No doc.
//// Nor this.
pub kernel fn def<const N: usize>(
    comptime first: bool = true, comptime second: i32 = 2 + 3, lambda: i32, lambda_: [i32; 2], it: class, shape: Shape,
    out: &mut Array<i32>, comptime format: Format = Format::Q4,
) {{
    let extra = match shape {{ Shape::Circle(c) => c.radius, Shape::None => 0, Shape::True {{ def, .. }} => def }};
    out[0] = second + lambda + lambda_[1] + it.from + it._items + it.__x + it.definition[0] + extra + N as i32;
}}

#[launch(units = 1)]
kernel fn int<T: Numeric>(x: &View<f32, (usize, usize)>, both: Option<Both<T>>, out: &mut Array<f32>) {{
    out[0] = x[1, 1] + match both {{ Some(b) => b.1 as f32, None => 0.0 }};
}}
"""
SHAPES = """
pub struct Circle { radius: i32 }
pub struct Hidden { by: i32 }
#[launch(units = x.len())]
pub kernel fn scale(x: &mut Array<i32>, how: Hidden) { x[ABSOLUTE_POS] *= how.by; }
"""
AWKWARD_USE = """
import numpy as np
import awkward as m
import cubec

out, floats = np.zeros(1, np.int32), np.zeros(1, np.float32)
it = m.class_(from_=10, float_=0.5, _items_=100, _ux=1000, Circle=m.Round(0), definition=np.full(1, 10_000, np.int32))
m.def_(lambda__=1, lambda_=[0, 20], it=it, shape=m.Shape.Circle(m.ORIGIN[0]), out=out, N=200)
results: list[float] = [out[0], it.from_, m.ORIGIN[0].radius, m.ORIGIN[1]]
m.def_(False, 0, lambda__=0, lambda_=(0, 0), it=it, shape=m.Shape.True_(1, def_=3), out=out, format=m.Format.Q8, N=0)
m.tuple_(out, m.Hidden(by=2))
m.int_(cubec.view(np.arange(6, dtype=np.float32), m.Rows(3)), m.Both(1.0, 0.5), floats)
results += [out[0], floats[0]]
"""
WRONG_CALLS = [
    "filters.adjust(x)",
    "filters.adjust(x, filters.Edge.Nearest)",
    "filters.adjust([1.0], filters.Affine(1, 2))",
    "filters.adjust(x, filters.Affine(gain='1', offset=2))",
    "filters.adjust(x, filters.Affine(1, 2), G='f32')",
    "filters.adjust.using(devise='interp')",
    "filters.adjust.using(device='interp')(x, 1.0)",
    "filters.adjust.emit('cuda', x)",
    "filters.smooth(x, x, filters.Edge.Nearest)",
    "filters.smooth(x, x, filters.Edge.Nearest, A=filters.Affine)",
    "filters.smooth(x, x, filters.Edge.Nearest, 1.5, A=filters.Relu)",
    "filters.smooth(x, integers, filters.Edge.Nearest, A=filters.Relu)",
    "filters.Edge.Farthest",
    "filters.Edge.Constant()",
    "filters.Edge()",
    "filters.Affine(1, 2).gian + 1",
    "filters.sharpen(x)",
    "tiles.pick(None, x)",
    "tiles.pick(integers, x)",
    "tiles.unpack(x, values=x, largest=x)",
    "tiles.unpack(words, x, values=x, largest=x)",
    "tiles.unpack(words, values=x)",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("filters.py", "__pycache__"))
    (tmp_path / "awkward.cube").write_text(AWKWARD, encoding="utf-8")
    (tmp_path / "shapes.cube").write_text(SHAPES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUBEC_DEVICE", "interp")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in "filters", "awkward":
        sys.modules.pop(name, None)


def write(name="filters", options=""):
    assert main(["bindings", f"{name}.cube", "-o", f"{name}.py", *shlex.split(options)]) == 0
    return Path(f"{name}.py").read_text(encoding="utf-8")


def imported(name="filters"):
    sys.modules.pop(name, None)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def python(*words, cwd=None, **variables):
    done = subprocess.run([sys.executable, *words], cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def replace_in(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), encoding="utf-8")


def test_the_module_is_as_recorded(golden):
    golden("python/filters.py", generated.without_checksum(write()))


def test_embedded_code_is_the_same_in_every_process():
    first = write(options=(options := "--set F=f32 A=Relu --target cuda:sm_90a"))
    python("-m", "cubec", "bindings", "filters.cube", "-o", "filters.py", *options.split(), PYTHONHASHSEED="1")
    assert Path("filters.py").read_text() == first


def test_the_example_runs(capsys):
    write()
    exec(Path("main.py").read_text())
    assert "match NumPy" in capsys.readouterr().out


def test_mypy_accepts_the_module_and_finds_each_wrong_call():
    pytest.importorskip("mypy")
    write(options="--set F=f32 A=Relu --target wgsl"), write("awkward")
    shutil.copy(TILES, "tiles.cube")
    write("tiles", shlex.join(["--plan", str(PLANS / "pick.toml"), "--plan", str(PLANS / "unpack.toml")]))
    Path("use.py").write_text(AWKWARD_USE)
    Path("wrong.py").write_text(
        "\n".join(
            [
                "import filters, tiles, numpy as np; x, integers = np.zeros(4, np.float32), np.zeros(4, np.int32)",
                "words = np.zeros(4, np.uint32); tiles.pick(x, x); tiles.unpack(words, values=x, largest=x)",
                *WRONG_CALLS,
                "",
            ]
        )
    )
    words = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, *map(str, Path().glob("*.py"))]
    report = subprocess.run(words, capture_output=True, text=True).stdout
    found = set(re.findall(r"(?m)^(.*?):(\d+): error", report))
    assert found == {("wrong.py", str(at + 3)) for at in range(len(WRONG_CALLS))}, report


def test_awkward_names_and_comments():
    write("awkward")
    exec(AWKWARD_USE, names := {})
    assert names["results"] == [11_338, 10, 2, -np.inf, 22_226, 4.5]
    m = names["m"]
    assert inspect.getdoc(m.def_.using(debug=True)) == f"{TEXT}\nSecond\npart."
    assert m.__doc__ == "# coding: ascii"
    assert "first: 'bool' = True, second: 'int' = ..., *, lambda__: 'int'" in str(inspect.signature(m.def_))
    assert type(m.ORIGIN[0]) is m.Circle and repr(m.Floats) == "<cubec type Floats>"


def test_values_compare_pickle_and_cannot_change():
    write()
    m = imported()
    for value in m.Affine(1.0, offset=2.0), m.Edge.Nearest, m.Edge.Constant(3.0), m.Relu, m.smooth.using(debug=True):
        assert pickle.loads(pickle.dumps(value)) == value
    assert m.Edge.Constant(3.0) != m.Edge.Constant(4.0)
    assert repr([m.Affine(1, 2), m.Edge.Constant(3)]) == "[Affine(gain=1, offset=2), Edge.Constant(3)]"
    with pytest.raises(AttributeError, match="cannot change"):
        m.Affine(1, 2).gain = 3
    with pytest.raises(cubec.LaunchError, match="use one of its variants: Constant, Nearest"):
        m.Edge(0)


def test_a_typed_kernel_can_be_tuned():
    write()
    m, x, out = imported(), np.array([-3, 0, 6], "f4"), np.zeros(3, "f4")
    cubec.autotune(m.smooth, {"A": [m.Relu], "cube_dim": [32, 64]})(x, out, m.Edge.Constant(0.0))
    assert out.tolist() == [0, 1, 2]


def test_names_that_python_had_to_change_serve_a_tuned_kernel_too():
    kernel = "kernel fn f(out: &mut Array<i32>, from: i32, comptime lambda: i32) { out[0] = from * lambda; }"
    Path("awkward.cube").write_text(f"#[launch(units = 1)] {kernel}")
    write("awkward")
    f, out = imported("awkward").f, np.zeros(1, "i4")
    for each in f, cubec.autotune(f, {"cube_dim": [32, 64]}):
        for factor in 2, 3, 2:
            each(out, from_=5, lambda_=factor)
            assert out[0] == 5 * factor
    with pytest.raises(cubec.LaunchError, match="`from` is given to `f` twice"):
        f(out, 5, from_=5, lambda_=2)


def test_embedded_variants_need_no_compiler(device, monkeypatch):
    target = cubec.device(device).target
    if device == "interp":
        pytest.skip("the interpreter runs no generated code")
    write(options=f"--set F=f32 F=f16 A=Relu --target {target.name}:{target.arch}")
    m, x, out = imported(), np.arange(32, dtype="f2"), np.zeros(32, "f4")
    monkeypatch.setenv("CUBEC_CACHE_DIR", "empty")
    monkeypatch.delattr(pipeline, "accept")
    m.adjust.using(device=device)(x, m.Affine(2, 1))
    m.smooth.using(device=device)(x.astype("f4"), out, m.Edge.Constant(-100), A=m.Relu)
    assert out.tolist() == [0, *range(3, 63, 2), 8]
    monkeypatch.setattr(tailoring, "is_large", lambda units, target: True)
    m.adjust.using(device=device)(long := np.ones(4096, "f4"), m.Affine(2, 1))
    assert (long == 3).all()


def test_other_variants_are_compiled_at_their_launch():
    write(options="--set F=f32 --kernel adjust --target cuda:sm_90a")
    replace_in("filters.py", "__global__", "/* embedded */ __global__")
    m, x = imported(), np.zeros(16, "f4")
    assert "embedded" in m.adjust.emit("cuda:sm_90a", x, m.Affine(1, 2))
    for target, array in ("cuda:sm_80", x), ("cuda:sm_90a", x[1:]), ("cuda:sm_90a", x.astype("f2")):
        assert "embedded" not in m.adjust.emit(target, array, m.Affine(1, 2))


@pytest.mark.parametrize(
    "change",
    [
        {"features": frozenset()},
        {"min_plane_dim": 2},
        {"max_plane_dim": 256},
        {"max_cube_dim": 128},
        {"shared_bytes": 1024},
        {"max_buffers": 4},
    ],
)
def test_a_device_with_less_than_the_code_assumes_does_not_get_it(change):
    write(options="--set F=f32 --kernel adjust --target wgsl")
    replace_in("filters.py", "@compute", "/* embedded */ @compute")
    m, target = imported(), replace(default_target("wgsl"), **change)
    arguments = np.zeros(16, "f4"), m.Affine(1, 2)
    assert "embedded" in m.adjust.emit("wgsl", *arguments)
    assert "embedded" not in m.adjust._launcher.variant(target, arguments, {}, m.adjust._options).generated.source


def test_a_wheel_runs_without_the_files_the_parser_or_a_cache(folder):
    pytest.importorskip("hatchling")
    Path("kernels/parts").mkdir(parents=True)
    Path("filters.cube").rename("kernels/filters.cube")
    Path("activations.cube").rename("kernels/parts/activations.cube")
    replace_in("kernels/filters.cube", "use activations", "use parts::activations")
    assert main(shlex.split("bindings kernels/filters.cube -o project/signals/filters.py --set F=f32 A=Relu")) == 0
    Path("project/signals/__init__.py").touch()
    Path("project/pyproject.toml").write_text(
        '[build-system]\nbuild-backend = "hatchling.build"\nrequires = []\n[project]\nname = "signals"\nversion = "1"'
    )
    python("-m", "hatchling", "build", "--target", "wheel", cwd="project")
    (wheel,) = Path("project/dist").iterdir()
    shutil.unpack_archive(wheel, "elsewhere/site", "zip")
    shutil.rmtree("kernels")
    use = """if True:
        import sys, numpy as np
        from signals import filters as m
        x = np.ones(16, "f4")
        print(all("adjust" in m.adjust.emit(each, x, m.Affine(2, 1)) for each in ("cuda", "hip", "wgsl", "opencl")))
        print("jinja2" in sys.modules)
        m.adjust(x, m.Affine(2, 1))
        m.smooth(x, out := x.copy(), m.Edge.Constant(0), A=m.Identity)
        print(out[:2].tolist(), "lark" in sys.modules)
    """
    printed = python("-c", use, cwd="elsewhere/site", CUBEC_CACHE_DIR=str(folder / "empty"))
    assert printed == "True\nFalse\n[2.0, 3.0] False\n"


@pytest.mark.parametrize("options", ["", "--set F=f32 A=Relu --target wgsl"])
def test_a_stale_module_says_so(options, monkeypatch):
    def refused(why):
        with pytest.raises(cubec.Error, match=f"filters.py is stale: .*{why}.*; make it again") as caught:
            imported()
        assert isinstance(caught.value, ImportError)

    first = write(options=options)
    for file in "filters.cube", "activations.cube":
        replace_in(file, "0.0", "1.0")
        refused(f"{file} has changed")
        replace_in(file, "1.0", "0.0")
    Path("activations.cube").rename("away")
    refused("activations.cube is gone")
    Path("away").rename("activations.cube")
    replace_in("filters.cube", "\n", "\r\n")
    assert imported().MOST_RADIUS == 16
    assert write(options=options) == first
    if options:
        monkeypatch.setattr(cache, "files_digest", lambda: "another")
        refused("another build of cubec")
    monkeypatch.setattr(cubec, "__version__", "99")
    refused("this is cubec 99")


def test_files_that_moved_beside_the_module_are_checked():
    assert main(shlex.split("bindings filters.cube -o deep/down/filters.py")) == 0
    Path("deep/down/filters.py").rename("filters.py")
    replace_in("activations.cube", "0.0", "1.0")
    with pytest.raises(cubec.Error, match=r"activations\.cube has changed"):
        imported()


def test_one_file_by_two_paths_is_one_module():
    Path("inner").mkdir()
    Path("inner/make.cube").write_text("use super::shapes::Circle; pub fn make() -> Circle { Circle { radius: 3 } }")
    Path("awkward.cube").write_text("""
        use shapes::Circle;
        #[launch(units = 1)]
        kernel fn main(x: &mut Array<i32>) { use inner::make::make; let c: Circle = make(); x[0] = c.radius; }""")
    write("awkward")
    for file in "awkward.cube", "shapes.cube", "inner/make.cube":
        Path(file).unlink()
    imported("awkward").main(x := np.zeros(1, "i4"))
    assert x[0] == 3


def test_a_kernel_that_lacks_a_setting_is_left_out_with_a_note(capsys):
    write(options="--set F=f32 --target wgsl")
    assert capsys.readouterr().err.startswith("note: `smooth` is not embedded: `smooth` needs `A`")


@pytest.mark.parametrize(
    "words, status, message",
    [
        ("filters.cube -o filters.cube", 2, "the name of a Python module"),
        ("filters.cube -o main.py", 1, "main.py was not written by cubec"),
        ("absent.cube -o new.py", 1, "cannot read absent.cube"),
        ("main.py -o new.py", 1, "--> main.py:1"),
        ("filters.cube -o new.py --set", 2, "needs `F`"),
        ("filters.cube -o new.py --set F", 2, "expected NAME=VALUE"),
        ("filters.cube -o new.py --set F=f32 radios=2 --target wgsl", 2, "there is no `radios` to set"),
        ("filters.cube -o new.py --set F=f32 F=f33 --target wgsl", 2, "in `F=f33`"),
        ("filters.cube -o new.py --set F=f32 A=Rleu --target wgsl", 2, "did you mean `Relu`"),
        ("filters.cube -o new.py --set F=f32 --kernel smooth", 2, "needs `A`"),
        ("filters.cube -o new.py --kernel smoth", 2, "did you mean `smooth`"),
        ("filters.cube -o new.py --target metal", 2, "no target `metal`"),
    ],
)
def test_a_wrong_call_writes_nothing(words, status, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["bindings", *words.split()]) == status
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_module_that_is_written_again_at_once_is_not_read_from_old_bytecode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    source, output = tmp_path / "gain.cube", tmp_path / "gain.py"
    for gain in 2, 3:
        source.write_text(f"const GAIN: i32 = {gain};")
        assert main(["bindings", str(source), "-o", str(output)]) == 0
        os.utime(output, (1, 1))
        spec = importlib.util.spec_from_file_location("gain", output)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert gain == module.GAIN
