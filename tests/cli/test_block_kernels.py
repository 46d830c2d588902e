"""Block kernels in the commands, in prebuilt modules, tuned, recorded, and as PyTorch operators."""

import importlib
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.paths import SUPPORT
from support.replays import REPLAYING, python_calls, warm

import cubec
from cubec.cli import main
from cubec.compiler import pipeline

PAGE = SUPPORT / "blocks.cube"
X = np.random.default_rng(0).standard_normal((3, 12)).astype("f4")
A, B = (np.random.default_rng(1).integers(-3, 4, shape).astype("f4") for shape in ((20, 72), (72, 24)))
FUNCTIONS = """
    struct Running<const M: usize> { largest: Block<f32, M, 1> }
    impl<const M: usize> Running<M> {
        fn take<const N: usize>(&mut self, s: Block<f32, M, N>) { self.largest = max(self.largest, s.row_max()); }
    }
    fn centred<V>(x: V) -> V { x - x.row_max() }
    fn product<A, B>(a: A, b: B) -> impl Copy { a @ b.t() }
    fn fetch<T: Float>(x: &Tensor<T>, at: (usize, usize, usize)) -> Block<T, 8, 16> { x.load::<8, 16>(at) }
    fn here(x: &Tensor<f32>) -> Block<f32, 8, 16> { x.load::<8, 16>(POS) }
    fn total(b: Block) -> f32 { b.sum() as f32 }
    #[launch(over = (q.shape(0), q.shape(1)), block = (1, 1))]
    kernel fn paged(q: &mut Tensor<f32>, table: &Tensor<i32>, k: &Tensor<f32>, comptime size: usize = q.shape(2)) {
        q.store(k.load::<1, size>((table[POS] as usize, POS.1, 0, 0)), (POS.0, POS.1, 0));
    }
"""


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("page.cube").write_bytes(PAGE.read_bytes())

    def run(line, status=0):
        found, printed = main(shlex.split(line)), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def test_check_finds_samples_and_mistakes(command):
    Path("k.cube").write_text(FUNCTIONS)
    assert command("check k.cube") == ""
    wrong = FUNCTIONS.replace("s.row_max()", "s.row_mix()").replace("q.shape(2)", "q.shape(2) as u8")
    Path("k.cube").write_text(wrong)
    printed = command("check k.cube", 1)
    assert printed.count("error: ") == 2 and "no method `row_mix`" in printed and "found `u8`" in printed


def test_run(command):
    np.save("x.npy", X)
    command("run page.cube softmax x=x.npy 'out=zeros(f32, 3, 12)' --device interp --stages 2 -o .")
    assert_allclose(np.load("out.npy"), softmax(X), rtol=1e-5)


def test_build_gives_what_a_launch_would(command):
    build = "build page.cube --target cuda --arch sm_80 --kernel"
    assert "default `x.shape(1).next_power_of_two()` needs" in command(f"{build} softmax --set F=f32", 2)
    settings = "T=f16 m=32 n=32 b.transposed=true c.alignment=start stages=2 cube_dim=64"
    a, b, c = np.zeros((8, 64), "f2"), cubec.device("interp").zeros((8, 64), "f16").T, np.zeros((8, 7), "f2")
    kernel = cubec.load(PAGE).matmul.using(cube_dim=64)
    expected, other = (kernel.using(stages=stages).emit("cuda:sm_80", a, b, c, m=32, n=32) for stages in (2, 3))
    assert command(f"{build} matmul --set {settings}") == expected != other


def test_prebuilt_code_serves_only_the_arrays_that_it_is_for(command, monkeypatch):
    command("bindings page.cube -o page.py --kernel softmax --target cuda:sm_80 --set F=f32 width=16")
    Path("page.py").write_text(Path("page.py").read_text().replace("__global__", "/* embedded */ __global__"))
    kernel, out = runpy.run_path("page.py")["softmax"], np.zeros_like(X)
    tensor = cubec.device("interp").tensor(X)
    for x in tensor[:, 1:], tensor[:, :11], tensor[:, :4], cubec.device("interp").zeros((12, 4), "f32").T:
        assert "embedded" not in kernel.emit("cuda:sm_80", x, out)
    monkeypatch.delattr(pipeline, "accept")
    assert "embedded" in kernel.emit("cuda:sm_80", X, out)


def test_tuning_sizes_and_hints(device):
    candidates = [{"m": 16, "n": 16}, {"m": 32, "n": 8, "cube_dim": 64, "stages": 2}]
    tuned, c = (
        cubec.autotune(cubec.load(PAGE, device=device).matmul, candidates, seconds=0.01),
        np.zeros((20, 24), "f4"),
    )
    assert tuned.tune(A, B, c) in candidates and not c.any()
    tuned(A, B, c)
    assert_array_equal(c, A @ B)


def test_only_a_block_kernel_takes_stages():
    kernel = cubec.compile("#[launch(units = 1)] kernel fn k() {}", device="interp").k
    with pytest.raises(cubec.LaunchError, match="takes no `stages`"):
        kernel.using(stages=2)()


@pytest.mark.parametrize("device", REPLAYING, indirect=True)
def test_warm_launches_and_recordings(gpu):
    kernel, x, out = cubec.load(PAGE).softmax, gpu.tensor(X), gpu.zeros(X.shape, "f32")
    warm(kernel, x, out)
    assert python_calls(kernel, x, out) <= 15
    # The trace must not serve another alignment.
    kernel(x[:, 1:], out[:, 1:])
    assert_allclose(out.numpy()[:, 1:], softmax(X[:, 1:]), rtol=1e-5)
    with gpu.record() as step:
        kernel(x, out)
        kernel(out, x)
    step.run()
    assert_allclose(x.numpy(), softmax(softmax(X)), rtol=1e-5)


def test_an_operator():
    torch = pytest.importorskip("torch")
    kernel = cubec.load(PAGE, device="interp").softmax
    operator = importlib.import_module("cubec.torch").register("blocks::softmax", kernel, outputs={"out": "x"})
    compiled = torch.compile(operator, backend="aot_eager", dynamic=True, fullgraph=True)
    for x in X, X[:, :5].copy():
        assert_allclose(compiled(torch.from_numpy(x)).numpy(), softmax(x), rtol=1e-5)
    assert_allclose(operator(torch.from_numpy(X), width=32).numpy(), softmax(X), rtol=1e-5)
