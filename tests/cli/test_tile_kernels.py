"""Tile kernels in `build`, `run` and `bindings`, which take `--plan`."""

import importlib
import pickle
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import tile_references as reference
from support.tile_references import LINEAR_GELU, LINEAR_GELU_PLAN, PLANS, TILES

import cubec
from cubec.cli import main
from cubec.compiler import pipeline
from cubec.runtime.api import programs

GELU = "linear_gelu.cube --plan linear_gelu.toml"


def arrays(batches, m, n, k):
    random = np.random.default_rng(0)
    a, weights, bias = (random.normal(size=shape).astype("f4") for shape in [(batches, m, k), (n, k), (n,)])
    return a, weights.T, bias, np.zeros((batches, m, n), "f4")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for file in LINEAR_GELU, LINEAR_GELU_PLAN, TILES, *PLANS.iterdir():
        shutil.copy(file, tmp_path)

    def run(line, status=0):
        found, printed = main(shlex.split(line)), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    yield run
    sys.modules.pop("bound", None)


def test_build_gives_the_source_of_a_launch(command):
    kernel = cubec.load(LINEAR_GELU).linear_gelu.using(plan=LINEAR_GELU_PLAN)
    built = command(f"build {GELU} --target wgsl --set T=f32 b.transposed=true a.rank=2 out.rank=2")
    a, b, bias, out = arrays(1, 5, 12, 8)
    assert kernel.emit("wgsl", a[0], b, bias, out[0]).partition("\n")[2] in built


@pytest.mark.parametrize(
    ("settings", "before"),
    [
        ("", np.zeros((5, 8), "f4")),
        ("before.transposed=true before.alignment=start", np.zeros((8, 5), "f4").T),
        ("before.strided=true before.alignment=unknown", np.zeros((5, 17), "f4")[:, 1::2]),
        ("space.n=7", np.zeros((5, 7), "f4")),
    ],
)
def test_settings_describe_a_tile_s_array(command, settings, before):
    Path("copy.cube").write_text(TILES.read_text("utf-8").replace("stored", "before").replace("rows", "after"))
    Path("copy.toml").write_text("levels = [{ cubes = { m = 4 } }]\n" + Path("scale.toml").read_text())
    built = command(f"build copy.cube --kernel untile --plan copy.toml --target cuda --set usize=u32 {settings}")
    device = cubec.device("interp")
    whole = device.tensor(before.base if before.base is not None else before)
    offset = (before.ctypes.data - (before if before.base is None else before.base).ctypes.data) // 4
    placed = whole.region.arranged(before.shape, [each // 4 for each in before.strides], offset)
    source = cubec.load("copy.cube").untile.using(plan="copy.toml").emit("cuda", placed, device.zeros(before.shape))
    assert source.partition("\n")[2] in built


def test_run_saves_a_tile_as_it_was_given(command):
    a, b, bias, out = arrays(2, 5, 7, 3)
    for name, array in {"a": a, "b": b, "bias": bias, "out": np.asfortranarray(out)}.items():
        np.save(name, array)
    plan = Path("linear_gelu.toml")
    plan.write_text(plan.read_text().replace('"n"], batches = ["b"]', '"n"], batches = ["b"], in_stride_order = true'))
    command(f"run {GELU} linear_gelu a=a.npy b=b.npy bias=bias.npy out=out.npy --device interp -o results")
    assert_allclose(np.load("results/out.npy"), reference.linear_gelu(a, b, bias), atol=1e-5)

    np.save("words", words := np.arange(6, dtype="u4").reshape(3, 2) * 0x1234567)
    zeros = "'values=zeros(f32, 3, 16)' 'largest=zeros(f32, 3, 1)'"
    command(f"run tiles.cube unpack --plan pick.toml --plan unpack.toml words=words.npy {zeros} --device interp -o .")
    assert_array_equal(np.load("values.npy"), reference.unpacked(words, 16))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("build linear_gelu.cube --target wgsl", 2, "takes the tile `a`; say how that is cut and bound with --plan"),
        ("run tiles.cube pick", 2, "takes the tile `line`"),
        ("export tiles.cube --kernel pick --plan scale.toml --for js -o out", 2, "scale.toml has no such operand"),
        ("bindings tiles.cube --plan typo.toml -o bound.py", 2, "in `pick`, `line` is a tile, and typo.toml has no"),
        ("build plain.cube --plan pick.toml --target wgsl", 2, "--plan is for a kernel that takes a `Tile`"),
        ("build tiles.cube --plan tiles.cube --target wgsl", 1, "tiles.cube is not TOML"),
        (f"build {GELU} --target wgsl --set T=f32 a.rank=1", 2, "`a.rank` must be `3` or `2`"),
        (f"build {GELU} --target wgsl --set T=f32 space.k=x", 2, "`space.k` must be a whole number"),
        (f"build {GELU} --target wgsl --set T=f32 space.k=5000000000", 2, "from 1 to 999999999"),
        (f"export {GELU} --for js --set T=f32 out.rank=2 -o out", 1, "`out` is written, and is broadcast"),
    ],
)
def test_a_wrong_call_is_explained(command, line, status, words):
    Path("plain.cube").write_text("#[launch(units = 1)] kernel fn f() {}")
    Path("typo.toml").write_text(Path("pick.toml").read_text().replace("line =", "Line ="))
    assert words in command(line, status)


def test_a_module_binds_arrays_and_holds_the_code_for_every_size(command, named_device, monkeypatch):
    device = named_device("opencl")
    command(f"bindings {GELU} -o bound.py --set T=f32 b.transposed=true --target opencl")
    assert "a: _cubec.Array[_typing.Any] |" in Path("bound.py").read_text("utf-8")
    plan = Path("linear_gelu.toml")
    plan.write_text(plan.read_text().replace("k = 16", "k = 8"))
    with pytest.raises(ImportError, match=r"linear_gelu\.toml has changed"):
        importlib.import_module("bound")
    plan.unlink()
    monkeypatch.setenv("CUBEC_CACHE_DIR", "empty")
    monkeypatch.delattr(pipeline, "accept")
    monkeypatch.delattr(programs, "parse")
    module = importlib.import_module("bound")
    kernel = pickle.loads(pickle.dumps(module.linear_gelu.using(device=device)))
    assert kernel is module.linear_gelu.using(device=device, plan=module.plans["linear_gelu.toml"])
    for sizes in (2, 70, 40, 20), (1, 1, 4, 4), (3, 5, 8, 64):
        kernel(*(given := arrays(*sizes)))
        assert_allclose(given[3], reference.linear_gelu(*given[:3]), atol=1e-5)


def test_a_kernel_without_a_plan_is_left_out_of_a_module_with_a_note(command):
    printed = command("bindings tiles.cube --plan pick.toml -o bound.py --set --target wgsl")
    assert "note: `untile` is not embedded: in `untile`, `stored` is a tile, and pick.toml has no such" in printed
    assert "`pick`" not in printed


def test_a_note_names_the_plan_that_failed(command):
    Path("other.toml").write_text(Path("pick.toml").read_text().replace("line = { ", 'line = { delivery = "tma", '))
    printed = command("bindings tiles.cube --plan pick.toml --plan other.toml -o bound.py --set --target wgsl")
    assert "note: `pick` is not embedded with other.toml: " in printed and "with pick.toml" not in printed
