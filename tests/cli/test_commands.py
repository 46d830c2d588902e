"""The `cubec` command as a user meets it: help, exit statuses, messages, and the files that it writes."""

import errno
import os
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.paths import EXAMPLES

import cubec
from cubec.cli import generated, main

KERNELS = """
    struct Pair { a: i32, b: f32 }
    enum Side { Lhs, Rhs, At(u32) }
    struct Buffers { source: &Array<f32>, target: &mut Array<f32> }
    trait Op { fn apply(x: f32) -> f32; }
    struct Relu;
    impl Op for Relu { fn apply(x: f32) -> f32 { max(x, 0.0) } }

    #[launch(units = out.len())]
    kernel fn mix<O: Op>(
        pair: Pair, side: Side, bias: Option<&Array<f32>>, out: &mut Array<f32>, comptime extra: u32 = 700,
    ) {
        let shift = match bias { Some(b) => b[ABSOLUTE_POS], None => 0.0 };
        let step = match side { Side::Lhs => 10, Side::Rhs => 20, Side::At(n) => n };
        out[ABSOLUTE_POS] = O::apply(pair.a as f32 * pair.b) + shift + (step + extra) as f32;
    }
    kernel fn number(out: &mut Array<u32>) { out[ABSOLUTE_POS] = ABSOLUTE_POS as u32; }
    #[launch(units = both.target.len())]
    kernel fn shift(both: Buffers) { both.target[ABSOLUTE_POS] = both.source[ABSOLUTE_POS + 1]; }
    #[launch(over = out.shape())]
    kernel fn copy<T: Scalar>(x: &Tensor<T>, out: &mut Tensor<T>) { out[POS] = x[POS]; }
"""
VIEWS = """
    struct Rows { rows: i32, cols: i32 }
    impl Layout for Rows {
        type Coords = (i32, i32);
        type Source = i32;
        fn to_source(&self, pos: (i32, i32)) -> i32 { pos.0 * self.cols + pos.1 }
        fn shape(&self) -> (i32, i32) { (self.rows, self.cols) }
    }
    #[launch(over = out.shape())]
    kernel fn copy(x: &View<f32, (i32, i32)>, out: &mut View<f32, (i32, i32)>) { out[POS] = x.read_or(POS, -1.0); }
    #[launch(cubes = 1, cube_dim = 32)]
    kernel fn boxed(x: &TensorMap<f32>, out: &mut TensorMap<f32>) {
        shared tile: [f32; 256];
        x.load(&mut tile, (0, 1));
        out.store(&tile, (0, 0));
    }
"""
SAXPY = "run saxpy.cube saxpy a=2 x=x.npy y=y.npy"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUBEC_TRACEBACK", raising=False)
    Path("k.cube").write_text(KERNELS)
    Path("v.cube").write_text(VIEWS)
    np.save("matrix.npy", np.arange(8, dtype="f4").reshape(2, 4))
    Path("saxpy.cube").write_bytes((EXAMPLES / "saxpy/saxpy.cube").read_bytes())
    np.save("x.npy", np.arange(4, dtype="f4"))
    np.save("y.npy", np.ones(4, "f4"))
    return tmp_path


@pytest.fixture
def command(capsys):
    """Runs a command line, expects the status, and gives stdout on success or else stderr."""

    def run(line, status=0):
        found = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert found == status, err
        assert "a fault in cubec" not in err
        assert not (status and out)
        return err if status else out

    return run


@pytest.fixture
def interp(monkeypatch):
    monkeypatch.setenv("CUBEC_DEVICE", "interp")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["check", "build", "run", "devices", "cache"])
def test_each_command_has_help(command, name):
    assert f"\n    {name} " in command("--help")
    assert command(f"{name} --help").startswith(f"usage: cubec {name}")


def test_version(command):
    assert command("--version") == f"cubec {cubec.__version__}\n"


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("", 2, "required: COMMAND"),
        ("chek k.cube", 2, "did you mean `check`?"),
        ("check", 2, "required: FILE"),
        ("check k.cube --fast", 2, "unrecognized arguments: --fast"),
        ("check absent.cube", 1, "cannot read absent.cube"),
        ("check .", 1, "cannot read ."),
        ("check x.npy", 1, "--> x.npy:1:1"),
        ("devices all", 2, "unrecognized arguments: all"),
        ("cache wipe", 2, "invalid choice"),
        ("build saxpy.cube", 2, "required: --target"),
        ("build saxpy.cube --target metal", 2, "invalid choice"),
        ("build saxpy.cube --target cuda", 2, "--set F=f32"),
        ("build saxpy.cube --target cuda --set F", 2, "expected NAME=VALUE"),
        ("build saxpy.cube --target cuda --set F=i32", 2, "must be `Float`"),
        ("build saxpy.cube --target cuda --set F=float", 2, "did you mean `f32`?"),
        ("build saxpy.cube --target cuda --set f=f32", 2, "write `F`, not `f`"),
        ("build saxpy.cube --target cuda --set F=f32 F=f16", 2, "`F` is given twice"),
        ("build saxpy.cube --target cuda --set F=f32 G=1", 2, "there is no `G` to set"),
        ("build saxpy.cube --target cuda --set F=f32 --arch gfx942", 2, "not a CUDA architecture"),
        ("build saxpy.cube --target cuda --set F=f32 --line-size 3", 2, "invalid choice"),
        ("build saxpy.cube --target cuda --set F=f32 --dump tree", 2, "--dump takes"),
        ("build saxpy.cube --target cuda --set F=f32 --dump ir=last", 2, "the stages are lower, "),
        ("build saxpy.cube --target cuda --set F=f32 -o saxpy.cu", 2, "-o takes a folder"),
        ("build saxpy.cube --target cuda --set F=f32 -o k.cube/out", 1, "k.cube is not a folder"),
        ("build saxpy.cube --target wgsl --set F=f64 -o out", 1, "has no `f64`"),
        ("build k.cube --target cuda --kernel numbre", 2, "did you mean `number`?"),
        ("build k.cube --target cuda --kernel number", 2, "--set cube_dim=256"),
        ("build k.cube --target cuda --kernel mix --set O=Relu", 2, "--set bias=None or --set bias=Some"),
        ("build k.cube --target cuda --kernel mix --set O=Relu bias=None extra=-1", 2, "does not fit in `u32`"),
        ("build k.cube --target cuda --kernel copy --set T=u8", 2, "--set x.rank=1"),
        ("build v.cube --target cuda --kernel boxed", 2, "--set x.box=64,64"),
        ("build v.cube --target cuda --kernel boxed --set x.box=4,999 out.box=4,4", 2, "from 1 to 256"),
        ("build v.cube --target cuda --kernel copy --set x.layout=f32", 2, "`f32` is not a layout"),
        ("run v.cube copy x=x.npy out=matrix.npy -o out", 2, "its memory has rank 1"),
        ("run v.cube copy 'x=view(x.npy, 3)' out=matrix.npy -o out", 2, "a view takes layouts"),
        ("run v.cube boxed 'x=tensor_map(matrix.npy)' out=matrix.npy -o out", 2, "takes tensor, box, swizzle"),
        ("run v.cube boxed x=matrix.npy out=matrix.npy -o out", 2, "make one with `tensor_map(tensor, box)`"),
        (SAXPY, 2, "say where with -o DIR"),
        (f"{SAXPY} -o y.npy", 2, "-o takes a folder"),
        (f"{SAXPY} -o k.cube", 1, "k.cube is not a folder"),
        (f"{SAXPY} z=1 -o out", 2, "no parameter `z`"),
        (f"{SAXPY} -o out --device wgsl", 2, "is not a device"),
        (f"{SAXPY} -o out --device opencl:first", 2, "is not a device"),
        (f"{SAXPY} -o out --device opencl:99", 1, "there is no opencl"),
        (f"{SAXPY} -o out --cubes 3", 2, "--cubes needs --cube-dim"),
        (f"{SAXPY} -o out --line-size 8", 1, "`x` cannot be read in lines of 8"),
        ("run saxpy.cube saxpy 2 x.npy y.npy -o out", 2, "expected NAME=VALUE"),
        ("run saxpy.cube saxpy a=2 x=x.npy -o out", 2, "needs its parameter `y`"),
        ("run saxpy.cube saxpy a=2,5 x=x.npy y=y.npy -o out", 2, "unexpected `,`"),
        ("run saxpy.cube saxpy a=1e99 x=x.npy y=y.npy -o out", 2, "does not fit in `f32`"),
        ("run saxpy.cube saxpy a=1e999 x=x.npy y=y.npy -o out", 2, "too large"),
        ("run saxpy.cube saxpy a=1/3 x=x.npy y=y.npy -o out", 2, "give a number a suffix"),
        ("run saxpy.cube saxpy a=2 x=x.csv y=y.npy -o out", 2, "only a .npy or .npz file"),
        ("run saxpy.cube saxpy a=2 x=absent.npy y=y.npy -o out", 1, "cannot read absent.npy"),
        ("run saxpy.cube saxpy a=2 x=x.npy 'y=zeros(f64, 4)' -o out", 2, "`y` holds f64, but must hold f32"),
        ("run saxpy.cube saxpy a=2 x=x.npy 'y=zeros(f32, 5)' -o out", 1, "x.elements() = 4, y.elements() = 5"),
        ("run saxpy.cube saxpy a=2 x=x.npy 'y=zeros(4)' -o out", 2, "takes a type and a shape"),
        ("run saxpy.cube saxpy a=2 x=x.npy 'y=zeros(f32, -4)' -o out", 2, "takes a type and a shape"),
        ("run saxpy.cube saxpy a=2 x=y.npy y=x.npy -o .", 2, "would replace another argument's input"),
        ("run k.cube number 'out=zeros(u32, 4)' -o out", 2, "give --units, or --cubes with --cube-dim"),
        ("run k.cube shift 'both=Buffers { source: x.npy, target: y.npy }' --debug -o out", 1, "--> k.cube:19:"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(command, interp, folder, line, status, message):
    before = contents(folder)
    assert message in command(line, status)
    assert contents(folder) == before


def test_a_diagnostic_is_the_same_from_every_command(command, interp):
    Path("blur.cube").write_text(
        "#[launch(units = x.len())]\nkernel fn blur(x: &mut Array<f32>, radius: i32) {\n    x[0] = x[0] + radius;\n}"
    )
    told = command("check blur.cube", 1)
    assert told.startswith("error: cannot add `f32` and `i32`\n --> blur.cube:3:12\n")
    assert command("build blur.cube --target hip", 1) == told
    assert command("run blur.cube blur x=x.npy radius=1 -o out", 1) == told


@pytest.mark.parametrize("target, suffix", [("cuda", "cu"), ("hip", "hip"), ("wgsl", "wgsl"), ("opencl", "cl")])
def test_build_prints_or_writes_the_source(command, target, suffix):
    printed = command(f"build --set F=f16 saxpy.cube --target {target}")
    assert "saxpy, with F = f16, LINE_SIZE = 8" in printed
    assert command(f"build saxpy.cube --target {target} --set F=f16 -o 'new folder/inner'") == ""
    (path,) = Path("new folder/inner").iterdir()
    assert (path.name, generated.without_checksum(path.read_bytes().decode())) == (f"saxpy.{suffix}", printed)


def test_build_gives_what_a_launch_compiles(command):
    kernels, x = cubec.load("k.cube"), np.zeros((3, 5), "u1")
    emitted = kernels.copy.emit("cuda", x, x.copy())
    assert command("build k.cube --target cuda --kernel copy --set T=u8 x.rank=2") == emitted


@pytest.mark.parametrize(
    "words, mark",
    [
        ("--kernel mix --set O=Relu bias=None", "700"),
        ("--kernel mix --set O=Relu bias=None extra='30 + 3'", "extra = 33"),
        ("--kernel mix --set O=Relu --set bias=Some", "__restrict__ bias"),
        ("--kernel number --set cube_dim=8,4", "__launch_bounds__(32)"),
        ("--kernel number --set launch=units usize=u64", "64-bit usize"),
        ("--kernel copy --set T=u8 x.rank=2 x.strided=true", "x_stride1"),
    ],
)
def test_build_takes_settings(command, words, mark):
    assert mark in command(f"build k.cube --target cuda {words}")


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90a", "hip", "wgsl", "opencl"])
def test_build_gives_what_a_launch_compiles_for_views(command, target):
    kernels, line = cubec.load("v.cube"), f"build v.cube --target {target.replace(':', ' --arch ')} --kernel"
    x, out, rows = np.zeros((16, 16), "f4"), np.zeros((16, 16), "f4"), kernels.Rows(16, 16)
    assert command(f"{line} copy") == kernels.copy.emit(target, x, out)
    assert command(f"{line} copy --set x.layout=Rows") == kernels.copy.emit(target, cubec.view(x.ravel(), rows), out)
    emitted = kernels.boxed.emit(target, cubec.tensor_map(x, (4, 8), 32), cubec.tensor_map(out, (4, 8), 32))
    assert command(f"{line} boxed --set x.box=4,8 out.box=4,8 x.swizzle=32 out.swizzle=32") == emitted


@pytest.mark.parametrize(
    "words, expected",
    [
        ("copy x=matrix.npy 'out=zeros(f32, 1, 5)'", [[0, 1, 2, 3, -1]]),
        ("copy 'x=view(x.npy, Rows { rows: 2, cols: 2 })' 'out=zeros(f32, 2, 3)'", [[0, 1, -1], [2, 3, -1]]),
        ("copy x=matrix.npy 'out=view(y.npy, Rows { rows: 2, cols: 2 })'", [0, 1, 4, 5]),
        ("""copy 'x=quantized(words.npy, 0.5, "q8")' 'out=zeros(f32, 1, 4)'""", [[1, 2, -0.5, 0]]),
        ("boxed 'x=tensor_map(matrix.npy, (1, 4))' 'out=tensor_map(zeros(f32, 1, 4), (1, 4))'", [[1, 2, 3, 0]]),
    ],
)
def test_run_takes_views(command, interp, words, expected):
    np.save("words.npy", np.array([[0x00FF0402]], "u4"))
    command(f"run v.cube {words} -o out")
    assert np.load("out/out.npy").tolist() == expected


def test_build_writes_a_file_for_each_kernel(command):
    command("build k.cube --target opencl --set O=Relu bias=None T=i16 x.rank=1 launch=units -o out")
    assert sorted(os.listdir("out")) == ["copy.cl", "mix.cl", "number.cl", "shift.cl"]


def test_dumps(command, golden):
    line = "build saxpy.cube --target cuda --set F=f32 --dump"
    golden("dumps/saxpy.ast", command(f"{line} ast"))
    golden("dumps/saxpy.ir", last := command(f"{line} ir"))
    every = command(f"{line} ir=all")
    assert every.startswith(command(f"{line} ir=lower")) and every.endswith(last)


@pytest.mark.parametrize("form", ["ast", "ir=all"])
def test_dumps_cover_shared_memory_loops_and_calls(command, form):
    dumped = command(
        f"build {shlex.quote(str(EXAMPLES / 'softmax/softmax.cube'))} --target cuda --set F=bf16 --dump {form}"
    )
    assert "partial" in dumped and " at 0x" not in dumped


def test_run_on_each_device(command, device):
    assert command(f"{SAXPY} --device {device} -o out") == ""
    assert os.listdir("out") == ["y.npy"]
    assert np.load("out/y.npy").tolist() == [1, 3, 5, 7]
    assert np.load("y.npy").tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "text, value",
    [("2", 2), ("-1.5", -1.5), (".5", 0.5), ("-.5", -0.5), ("+3", 3), ("25E-2", 0.25), ("1.0f32/4.0", 0.25)],
)
def test_run_reads_numbers(command, interp, text, value):
    command(f"run saxpy.cube saxpy -o out a={text} x=x.npy y=y.npy")
    assert np.load("out/y.npy").tolist() == [1 + value * x for x in range(4)]


@pytest.mark.parametrize(
    "words, name, expected",
    [
        ("mix 'pair=Pair { a: 3, b: 2 }' 'side=Side::At(40)' bias=x.npy out=y.npy O=Relu", "out", [746, 747, 748, 749]),
        ("mix 'pair=Pair { a: -3, b: 2 }' side=Side::Rhs bias=None 'out=zeros(f32, 1)' O=Relu extra=1", "out", [21]),
        ("shift 'both=Buffers { source: x.npy, target: y.npy }'", "both.target", [1, 2, 3, 0]),
        ("number 'out=zeros(u32, 2, 2)' --units 3", "out", [[0, 1], [2, 0]]),
        ("number 'out=zeros(u32, 5)' --cubes 2 --cube-dim 2", "out", [0, 1, 2, 3, 0]),
    ],
)
def test_run_reads_every_kind_of_argument(command, interp, words, name, expected):
    command(f"run k.cube {words} -o out")
    assert np.load(f"out/{name}.npy").tolist() == expected


@pytest.mark.parametrize(
    "dtype", ["?", "u1", ">i4", "i8", "f2", "f8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_run_keeps_every_bit_of_any_npy_file(command, interp, dtype):
    x = np.arange(6).reshape(3, 2).astype(dtype).T
    np.save("my input.npy", x)
    np.save("blank.npy", np.zeros_like(x))
    command("run k.cube copy 'x=my input.npy' out=blank.npy -o out")
    # Only the blanks that pad the header differ.
    assert Path("out/out.npy").read_bytes().replace(b"\t", b" ") == Path("my input.npy").read_bytes()


@pytest.mark.parametrize("name", ["_device", "__fill"])
def test_run_takes_a_kernel_of_any_name(command, interp, folder, name):
    (folder / "odd.cube").write_text(f"#[launch(units = 1)] kernel fn {name}(out: &mut Array<i32>) {{ out[0] = 3; }}")
    command(f"run odd.cube {name} 'out=zeros(i32, 1)' -o out")
    assert np.load("out/out.npy").tolist() == [3]


def test_run_expands_a_tilde(command, interp, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    Path("x.npy").rename("X.NPY")
    command("run saxpy.cube saxpy a=2 x=~/X.NPY y=y.npy -o out")
    assert np.load("out/y.npy").tolist() == [1, 3, 5, 7]


def test_run_updates_a_file_in_place(command, interp):
    command(f"{SAXPY} -o .")
    command("run saxpy.cube saxpy a=1 x=y.npy y=y.npy -o .")
    assert np.load("y.npy").tolist() == [2, 6, 10, 14]


def test_a_replaced_file_keeps_its_links_and_its_permissions(command, interp):
    Path("out").mkdir()
    Path("out/y.npy").symlink_to("../y.npy")
    Path("y.npy").chmod(0o600)
    command("run saxpy.cube saxpy a=2 x=x.npy y=out/y.npy -o out")
    assert Path("out/y.npy").is_symlink() and np.load("y.npy").tolist() == [1, 3, 5, 7]
    assert Path("y.npy").stat().st_mode & 0o777 == 0o600


def test_a_read_only_or_special_file_is_not_replaced(command, interp, monkeypatch):
    os.mkfifo("saxpy.cl")
    assert "not a regular file" in command("build saxpy.cube --target opencl --set F=f32 -o .", 1)
    # Permissions do not bind the superuser.
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "y.npy")
    assert "y.npy: it is read-only" in command(f"{SAXPY} -o .", 1)
    assert Path("saxpy.cl").is_fifo() and np.load("y.npy").tolist() == [1] * 4


def test_run_refuses_a_file_that_is_not_numbers(command, interp):
    whole = Path("x.npy").read_bytes()
    for damaged in b"", b"1,2,3,4\n", whole[:20], whole[:-1], whole.replace(b"(4,)", b"(4,,"):
        Path("x.npy").write_bytes(damaged)
        assert command(f"{SAXPY} -o out", 1).startswith("error: x.npy is ")
    np.save("x.npy", np.array([{}]))
    assert "does not hold numbers" in command(f"{SAXPY} -o out", 1)


def test_a_full_disk_loses_nothing(command, interp, folder, monkeypatch):
    Path("swap.cube").write_text(
        "#[launch(units = 1)] kernel fn swap(x: &mut Array<f32>, y: &mut Array<f32>) { x[0] = 5.0; y[0] = 6.0; }"
    )
    before, written = contents(folder), []

    def room_for_one(handle):
        if written:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(handle)

    monkeypatch.setattr(os, "fsync", room_for_one)
    assert "cannot write y.npy: No space left" in command("run swap.cube swap x=x.npy y=y.npy -o .", 1)
    assert contents(folder) == before


def test_devices_lists_what_is_present(command, device):
    assert any(line.split()[:1] == [device] for line in command("devices").partition("Absent:")[0].splitlines())


def test_cache_clear_leaves_other_files(command, interp, folder, monkeypatch):
    monkeypatch.setenv("CUBEC_CACHE_DIR", str(cache := folder / "cache"))
    assert command("cache path") == f"{cache}\n"
    assert "holds   0 entries" in command("cache")
    command(f"{SAXPY} -o cache")
    assert "holds   0 entries" not in command("cache")
    assert command("cache clear").startswith("removed ")
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["y.npy"]


def test_a_closed_pipe_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "cubec", "build", "saxpy.cube", "--target", "cuda", "--set", "F=f32"]
    done = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
