"""Kernels as PyTorch operators, and what `cubec.ops` does with a tensor that needs a gradient."""

import importlib
import inspect
import runpy
import weakref

import pytest
from support.paths import EXAMPLES, SUPPORT
from support.tile_references import LINEAR_GELU, LINEAR_GELU_PLAN, PLANS, TILES

import cubec
from cubec import tile

torch = pytest.importorskip("torch")
register = importlib.import_module("cubec.torch").register
HOME = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = """
    struct Pair { a: f32, b: f32 }
    #[launch(units = y.len())]
    kernel fn saxpy<F: Float>(a: F, x: &Array<F>, y: &mut Array<F>) { y[ABSOLUTE_POS] += a * x[ABSOLUTE_POS]; }

    #[launch(units = x.len())]
    kernel fn affine<F: Float>(x: &Array<F>, gain: &Array<F>, bias: Option<&Array<F>>, out: &mut Array<F>) {
        let i = ABSOLUTE_POS;
        out[i] = x[i] * gain[i] + match bias { Some(b) => b[i], None => 0.0 };
    }
    #[launch(units = grad_x.len())]
    kernel fn affine_back<F: Float>(
        grad_out: &Array<F>, gain: &Array<F>, grad_x: &mut Array<F>, grad_bias: Option<&mut Array<F>>,
    ) {
        let i = ABSOLUTE_POS;
        grad_x[i] = grad_out[i] * gain[i];
        if let Some(b) = grad_bias { b[i] = grad_out[i]; }
    }

    #[launch(units = 1)]
    kernel fn mixed<T: Int, const N: usize>(
        like: &View<f32, usize>, out: &mut Array<i32>, count: &mut Array<T>, lambda: (i32, i32), flag: bool, pair: Pair,
        comptime more: i32 = 7,
    ) {
        out[0] = lambda.0 * lambda.1 + flag as i32 + pair.b as i32 + more + N as i32;
        count[0] += 1;
    }
"""


@pytest.fixture(scope="module")
def k():
    return cubec.compile(KERNELS, device="interp")


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBEC_DEVICE", "interp")
        yield runpy.run_path(str(EXAMPLES / "pytorch/train.py"))


@pytest.fixture
def affine(k):
    return register("tests::affine", k.affine, outputs={"out": "x"}, backward=k.affine_back)


def random(*shape, dtype=torch.float32, grad=False):
    return torch.randn(*shape, dtype=dtype, device=HOME, requires_grad=grad)


def test_the_example_trains_as_plain_pytorch_does(example, capsys):
    example["main"](HOME, "inductor" if HOME == "cuda" else "aot_eager")
    manners = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert manners == ["compiled"] * 3 + ["replayed"] * 3 * (HOME == "cuda")


def test_an_operator_is_refused_in_a_recording(affine):
    x = random(8)
    with pytest.raises(cubec.LaunchError, match="`tests::affine` cannot be recorded"), cubec.device("interp").record():
        affine(x, x, None)
    assert torch.equal(affine(x, x, None), x * x)


def test_opcheck_passes(example, k):
    arguments = random(3, 8, grad=True), random(3, 8, grad=True), random(8, grad=True), 1e-6
    assert set(torch.library.opcheck(example["add_rms_norm"], arguments).values()) == {"SUCCESS"}
    saxpy = register("tests::saxpy", k.saxpy)
    assert set(torch.library.opcheck(saxpy, (2.0, random(4), random(4))).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2.0**-6)])
def test_the_norm_and_its_gradients_match(example, dtype, tolerance):
    """With a transposed input, a row longer than a cube, and a gradient that is one number repeated."""
    torch.manual_seed(0)
    inputs = random(1030, 35, dtype=dtype).T, random(35, 1030, dtype=dtype), random(1030, dtype=dtype)
    mix, results = random(35, 1030, dtype=dtype), []
    for function, precision in (example["fused"], dtype), (example["plain"], torch.float64):
        leaves = [each.detach().to(precision).requires_grad_() for each in inputs]
        out, total = function(*leaves)
        results.append([out, total, *torch.autograd.grad((out * mix).sum() + total.sum(), leaves)])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=tolerance * theirs.abs().mean().item())


def test_a_mutation_survives_compiling(k):
    saxpy = register("tests::saxpy", k.saxpy)
    assert str(saxpy._schema) == "tests::saxpy(float a, Tensor x, Tensor(a2!) y, ScalarType? F=None) -> ()"

    def twice(x, y):
        before = y + 0
        saxpy(2.0, x, y)
        torch.ops.tests.saxpy(1.0, before, y)
        return y - before

    x, y = torch.arange(4.0, device=HOME), torch.ones(4, device=HOME)
    compiled = torch.compile(twice, fullgraph=True, backend="inductor" if HOME == "cuda" else "aot_eager")
    assert (compiled(x, y).tolist(), y.tolist()) == ([1, 3, 5, 7], [2, 4, 6, 8])


@pytest.mark.skipif(HOME != "cuda", reason="needs a CUDA device")
def test_the_compiler_captures_its_own_graphs(example):
    compiled = torch.compile(example["fused"], fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        leaves = random(64, 256, grad=True), random(64, 256, grad=True), random(256, grad=True)
        ours, theirs = (torch.autograd.grad(each(*leaves)[0].sum(), leaves) for each in (compiled, example["plain"]))
        torch.testing.assert_close(ours, theirs)


def test_every_kind_of_argument(k):
    mixed = register("tests::mixed", k.mixed, outputs={"out": "like"}, fixed={"pair": k.Pair(1.0, 20.0)})
    like, count = random(3), torch.zeros(1, dtype=torch.int8, device=HOME)
    assert mixed(like, count, (2, 3), True, N=100).tolist() == [134, 0, 0]
    assert mixed(like, count, lambda_=[2, 3], flag=False, more=0, T=torch.int8, N=0).tolist() == [26, 0, 0]
    with pytest.raises(cubec.LaunchError, match="nothing says what `N`"):
        mixed(like, count, (2, 3), True)
    assert count.item() == 2
    fake = mixed(like.to("meta"), count.to("meta"), (2, 3), True, N=1)
    assert (fake.shape, fake.dtype, fake.device.type) == ((3,), torch.int32, "meta")


def test_a_tuned_kernel_is_an_operator_too(k):
    tuned = cubec.autotune(k.mixed, {"more": [1], "N": [2]})
    mixed = register("tests::tuned", tuned, outputs={"out": "like"}, fixed={"pair": k.Pair(1.0, 20.0)})
    assert mixed(random(1), torch.zeros(1, dtype=torch.int32, device=HOME), (2, 3), False).tolist() == [29]


@pytest.mark.parametrize("has_bias", [True, False])
def test_gradcheck_passes(affine, has_bias):
    x, bias = (random(2, 2, dtype=torch.float64, grad=True) for _ in range(2))
    gain = random(2, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x, bias: affine(x.T, gain, bias), (x, bias if has_bias else None))


def test_only_what_the_backward_kernel_reads_is_saved(affine):
    leaf, gain = random(4, grad=True), random(4)
    x = leaf + 1
    out, alive = affine(x, gain), weakref.ref(x)
    del x
    assert alive() is None
    assert torch.equal(torch.autograd.grad(out.sum(), leaf, retain_graph=True)[0], gain)
    gain += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_no_gradient_is_dropped(affine, k):
    saxpy, x, y = register("tests::saxpy", k.saxpy), random(4, grad=True), random(4)
    before = y.clone()
    with pytest.raises(cubec.UnsupportedError, match="`x` needs a gradient, which `tests::saxpy` does not give"):
        saxpy(2.0, x, y)
    assert torch.equal(y, before)
    with pytest.raises(cubec.UnsupportedError, match="`gain` needs a gradient"):
        affine(y, x)
    with pytest.raises(cubec.UnsupportedError, match="no second gradient"):
        torch.autograd.grad(affine(x, y).sum(), x, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(cubec.UnsupportedError, match="`x` has a tangent"):
        affine(torch.autograd.forward_ad.make_dual(y, y), y)
    with torch.no_grad():
        saxpy(1.0, x, y)
    with torch.inference_mode():
        assert torch.equal(affine(y, y), (before + x) ** 2)


@pytest.mark.parametrize(
    "name, kernel, options, message",
    [
        ("saxpy", "saxpy", {}, "as in .my_project::saxpy."),
        ("aten::add", "saxpy", {}, "already has an operator `aten::add`"),
        ("tests::bad", "Pair", {}, "made of kernels"),
        ("tests::bad", "mixed", {}, "`pair` of `mixed` is a `Pair`, which no operator takes"),
        ("tests::bad", "saxpy", {"fixed": {"z": 1}}, "`fixed` cannot name `z`"),
        ("tests::bad", "saxpy", {"outputs": {"x": "y"}}, "`outputs` cannot name `x`; it may name y"),
        ("tests::bad", "affine", {"outputs": {"out": "gian"}}, "did you mean `gain`"),
        ("tests::bad", "affine", {"outputs": {"out": "bias"}}, "may be None"),
        ("tests::bad", "affine", {"outputs": {"out": lambda y: y}}, "cannot name `y`"),
        ("tests::bad", "affine", {"outputs": {"out": (2, 3)}}, "the name of a tensor or a function"),
        ("tests::bad", "affine", {"backward": "affine_back"}, "cannot write `out` in place"),
        ("tests::bad", "affine", {"outputs": {"out": "x"}, "backward": "saxpy"}, "`saxpy` cannot name `a`"),
    ],
)
def test_a_wrong_registration_is_refused(k, name, kernel, options, message):
    options = {key: getattr(k, value) if key == "backward" else value for key, value in options.items()}
    with pytest.raises(cubec.Error, match=message):
        register(name, getattr(k, kernel), **options)
    assert not hasattr(torch.ops.tests, "bad")


def test_a_name_that_is_registered_again_gets_the_new_kernel(k):
    first = register("tests::again", k.saxpy)
    changed = cubec.compile(KERNELS.replace("+= a *", "-= a *"), device="interp")
    assert register("tests::again", changed.saxpy) is first
    with pytest.raises(cubec.LaunchError, match=r"is registered as `again\(float a, .*cannot change"):
        register("tests::again", k.affine)
    first(2.0, torch.ones(1, device=HOME), y := torch.zeros(1, device=HOME))
    assert y.item() == -2


def test_one_graph_serves_every_size(example):
    compiled = torch.compile(example["fused"], fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 3, 5:
        leaves = random(rows, 8, grad=True), random(rows, 8, grad=True), random(8, grad=True)
        with torch._dynamo.config.patch(error_on_recompile=rows > 3):
            ours = torch.autograd.grad(compiled(*leaves)[0].sum(), leaves)
        torch.testing.assert_close(ours, torch.autograd.grad(example["plain"](*leaves)[0].sum(), leaves))


def test_an_output_must_be_new(k):
    affine = register("tests::aliased", k.affine, outputs={"out": lambda x: x.view(-1)})
    with pytest.raises(cubec.LaunchError, match="must give a new tensor"):
        affine(random(2), random(2))


def arguments_for(name):
    """By the names of the operation's parameters, with every optional tensor too."""
    scheme = cubec.QuantScheme("q8", block=(1, 8))
    shape = (1, 1, 8, 8) if name in ("attention", "conv2d") else (8, 8)
    known = {"equation": "ij,jk->ik", "scheme": scheme, "shape": shape, "seed": 1, "device": "interp"}
    known |= {each: random(*shape) for each in ("a", "b", "x", "w", "q", "k", "v")}
    known |= {"weight": random(8), "bias": random(1 if name == "conv2d" else 8), "condition": random(8) > 0}
    if name == "topk":
        known["k"] = 3
    if name == "dequantize":
        known["q"] = cubec.ops.quantize(known["x"], scheme, device="interp")
    return {each: known[each] for each in inspect.signature(getattr(cubec.ops, name)).parameters if each in known}


@pytest.mark.parametrize("name", cubec.ops.__all__)
def test_an_operation_gives_a_gradient_or_raises(name):
    operation, arguments = getattr(cubec.ops, name), arguments_for(name)

    def floats(values):
        tensors = [each.scales if isinstance(each, cubec.View) else each for each in values]
        return [each for each in tensors if isinstance(each, torch.Tensor) and each.is_floating_point()]

    def check(given):
        for tensor in floats(given.values()):
            tensor.requires_grad_()
            with pytest.raises(cubec.UnsupportedError, match="needs a gradient"):
                operation(**given)
            tensor.requires_grad_(False)

    check(arguments)
    result = operation(**arguments)
    if not floats(arguments.values()):
        # It takes no tensor, so it gave an array of NumPy's.
        result = torch.from_numpy(result).to(HOME)
    for given in arguments, arguments | {"out": result}:
        # A call that is remembered, even one with the same tensors, must look again.
        with torch.no_grad():
            for tensor in floats(given.values()):
                tensor.requires_grad_()
            operation(**given)
            for tensor in floats(given.values()):
                tensor.requires_grad_(False)
        operation(**given)
        check(given)


def test_a_tile_kernel_needs_a_plan_to_be_an_operator_and_autograd_hears_of_its_writes():
    copy = cubec.load(SUPPORT / "tiles.cube").copy
    with pytest.raises(cubec.LaunchError, match=r"register `copy.using\(plan="):
        register("tests::bad", copy, outputs={"out": "x"})
    plan = tile.Launcher(tile.Space(b=1, m=2, n=3), [tile.cubes(m=1), tile.units(n=1)], "interp")
    x, saved = torch.arange(6.0).reshape(2, 3), torch.zeros(3, 2)
    loss = (torch.ones(3, 2, requires_grad=True) * saved).sum()
    copy(*(plan.arg(each).axes("m", "n").batches("b").in_stride_order().build() for each in (x, saved.T[None])))
    assert saved.T.tolist() == x.tolist()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tile_kernel_with_a_plan_is_an_operator_for_any_size():
    kernel = cubec.load(LINEAR_GELU).linear_gelu.using(plan=LINEAR_GELU_PLAN)
    fused = register("tests::linear_gelu", kernel, outputs={"out": lambda a, b: a.new_empty(*a.shape[:2], b.shape[1])})
    into = register("tests::linear_gelu_into", kernel)
    assert str(into._schema) == "tests::linear_gelu_into(Tensor a, Tensor b, Tensor bias, Tensor(a3!) out) -> ()"
    compiled = torch.compile(lambda *given: 2 * fused(*given), fullgraph=True, dynamic=True, backend="aot_eager")
    for batches, m, n, k in (2, 5, 12, 8), (3, 70, 40, 20):
        a, weights, bias = (torch.randn(shape, device=HOME) for shape in [(batches, m, k), (n, k), (n,)])
        expected = torch.nn.functional.gelu(a.double() @ weights.T.double() + bias).float()
        torch.testing.assert_close(compiled(a, weights.T, bias), 2 * expected)
        into(a, weights.T, bias, out := torch.empty_like(expected))
        torch.testing.assert_close(out, expected)
    torch.library.opcheck(fused, (a, weights.T, bias))
    unpack = register("tests::unpack", cubec.load(TILES).unpack.using(plan=PLANS / "unpack.toml"))
    assert [each.name for each in unpack._schema.arguments] == ["words", "values", "largest"]
    with pytest.raises(cubec.LaunchError, match=r"register `unpack.using\(plan="):
        register("tests::bad", kernel, outputs={"out": "a"}, backward=cubec.load(TILES).unpack)


def launches(k):
    """Ways in which a tensor reaches a kernel without an operator. Each takes an input and an output."""
    plan = tile.Launcher(
        tile.Space(b=1, m=1, n=4), [tile.cubes(m=1), tile.units(n=1)], "cuda" if HOME == "cuda" else "interp"
    )
    copy, tuned = cubec.load(SUPPORT / "tiles.cube").copy, cubec.autotune(k.saxpy, {"F": ["f32"]})
    return {
        "kernel": lambda x, y: k.saxpy(1.0, x, y),
        "tuned": lambda x, y: tuned(1.0, x, y),
        "option": lambda x, y: k.affine(y, y, x, y),
        "tile": lambda x, y: copy(*(plan.arg(each[None]).axes("m", "n").batches("b").build() for each in (x, y))),
        "operation": lambda x, y: cubec.ops.cumsum(x, out=y, device="interp"),
    }


@pytest.fixture(params=["kernel", "tuned", "option", "tile", "operation"])
def launch(k, request):
    """Already warm, since a repeat takes a way of its own."""
    launch = launches(k)[request.param]
    for _ in range(2):
        launch(random(4), random(4))
    return launch


def test_a_launch_drops_no_gradient(launch):
    x, y = torch.nn.Parameter(random(4)), torch.zeros(4, device=HOME)
    for arguments in (x, y), (y, x), (x + 1, y):
        with pytest.raises(cubec.UnsupportedError, match=r"needs a gradient.*no_grad.*detach.*autograd\.Function"):
            launch(*arguments)
    assert not y.any()
    with torch.no_grad():
        launch(x, y)
    assert y[0] == x[0]


def test_a_launch_drops_no_tangent(launch):
    x, y, forward = random(4), torch.zeros(4, device=HOME), torch.autograd.forward_ad
    with forward.dual_level(), torch.no_grad():
        for arguments in (forward.make_dual(x, x), y), (y, forward.make_dual(x, x)):
            with pytest.raises(cubec.UnsupportedError, match="has a tangent"):
                launch(*arguments)
        launch(x, y)
    assert y[0] == x[0]


def jit_trace(function, *arguments):
    return torch.jit.trace(function, arguments, check_trace=False)


def fx_trace(function, *arguments, **options):
    return importlib.import_module("torch.fx.experimental.proxy_tensor").make_fx(function, **options)(*arguments)


def early_fx_trace(function, *arguments):
    return fx_trace(function, *arguments, pre_dispatch=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [jit_trace, fx_trace, early_fx_trace])
def test_a_trace_leaves_out_no_launch(launch, trace):
    def function(x):
        launch(x, y := torch.empty_like(x))
        return y

    with pytest.raises(cubec.UnsupportedError, match=r"is being traced.*cubec\.torch\.register"):
        trace(function, random(4))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_leaves_out_no_repeat_on_tensors_without_axes(k):
    for _ in range(2):
        k.saxpy(1.0, random(()), random(()))
    with pytest.raises(cubec.UnsupportedError, match="is being traced"):
        jit_trace(lambda x: k.saxpy(1.0, x, x) or x, random(()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [jit_trace, fx_trace, early_fx_trace])
def test_an_operator_can_be_traced(affine, k, trace):
    saxpy = register("tests::saxpy", k.saxpy)

    def function(x):
        saxpy(2.0, x, y := affine(x, x))
        return y

    assert trace(function, random(2))(torch.full((2,), 3.0, device=HOME)).tolist() == [15, 15]


def test_a_function_of_ones_own_gives_a_launch_its_gradient(k):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            k.saxpy(2.0, x, y := torch.zeros_like(x))
            return y

        backward = jvp = staticmethod(lambda context, change: 2 * change)

    x, forward = random(4, grad=True), torch.autograd.forward_ad
    assert torch.autograd.grad(Twice.apply(x).sum(), x)[0].tolist() == [2] * 4
    with forward.dual_level():
        assert torch.equal(forward.unpack_dual(Twice.apply(forward.make_dual(x, x))).tangent, 2 * x)


@pytest.mark.parametrize("home", sorted({"cpu", HOME}))
@pytest.mark.parametrize("name", cubec.ops.__all__)
def test_out_tells_autograd(name, home):
    operation, arguments = getattr(cubec.ops, name), arguments_for(name)
    out = operation(**arguments)
    if isinstance(out, cubec.View):
        written = [out.values, out.scales]
    else:
        written = [torch.as_tensor(each).to(home) for each in (out if isinstance(out, tuple) else [out])]
        out = tuple(written) if isinstance(out, tuple) else written[0]
    for _ in range(3):
        before = [each._version for each in written]
        operation(**arguments, out=out)
        assert all(each._version > version for each, version in zip(written, before, strict=True))


def test_an_old_pytorch_is_refused_before_anything_runs(k, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    # As in a process that began with that version.
    monkeypatch.setattr("cubec.library.ops.calls._tracers", {})
    y = torch.zeros(7, device=HOME)
    for call in (
        lambda: k.saxpy.using(line_size=1, cube_dim=7)(1.0, y + 1, y),
        lambda: cubec.ops.uniform(7, 1, out=y),
        lambda: register("a::b", k.saxpy),
    ):
        with pytest.raises(cubec.UnsupportedError, match=r"PyTorch 2\.5 or later, and this is 2\.4\.1"):
            call()
    assert not y.any()


def test_an_operator_reads_its_inputs_as_they_were():
    source = """#[launch(units = 1)]
        kernel fn shift(x: &Tensor<f32>, out: &mut Tensor<f32>) { for i in 1..x.len() { out[i] = x[i - 1]; } }"""
    shift = register("tests::shift", cubec.compile(source, device="interp").shift)

    def function(x):
        shift(x.clone(), x)
        return x + 1

    assert torch.compile(function, fullgraph=True)(torch.arange(5.0, device=HOME)).tolist() == [1, 1, 2, 3, 4]
    x = torch.arange(9.0, device=HOME)
    shift(x[1::2], x[3:7])
    assert x.tolist() == [0, 1, 2, 3, 1, 3, 5, 7, 8]


@pytest.fixture(scope="module")
def holders():
    source = """
        struct Gain { values: &Array<f32> }
        struct Log { last: Option<&mut Array<f32>> }
        #[launch(units = x.len())]
        kernel fn scale(x: &Array<f32>, gain: Gain, out: &mut Array<f32>) {
            out[ABSOLUTE_POS] = gain.values[0] * x[ABSOLUTE_POS];
        }
        #[launch(units = 1)]
        kernel fn scale_back(grad_out: &Array<f32>, grad_x: &mut Array<f32>) { grad_x[0] = grad_out[0]; }
        #[launch(units = 1)]
        kernel fn note(x: &Array<f32>, log: Log) { if let Some(last) = log.last { last[0] = x[0]; } }"""
    return cubec.compile(source, device="interp")


def test_a_fixed_tensor_loses_no_gradient(holders):
    gain, x = random(1), random(1, grad=True)
    options = {"outputs": {"out": "x"}, "backward": holders.scale_back, "fixed": {"gain": holders.Gain(gain)}}
    scale = register("tests::scale", holders.scale, **options)
    assert scale(x) == gain * x
    gain.requires_grad_()
    with pytest.raises(cubec.UnsupportedError, match=r"`gain` needs a gradient.*`fixed`"):
        scale(x)
    with torch.no_grad():
        assert scale(x) == gain * x
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(cubec.UnsupportedError, match="`gain` has a tangent"):
        dual = holders.Gain(forward.make_dual(gain.detach(), random(1)))
        register("tests::scale", holders.scale, **options | {"fixed": {"gain": dual}})(x)


def test_a_compiler_drops_no_write_to_a_fixed_tensor(k, holders):
    last, x = torch.zeros(1, device=HOME), torch.ones(1, device=HOME)
    for operator in (
        register("tests::fixed_write", k.saxpy, fixed={"a": 1.0, "y": last}),
        register("tests::note", holders.note, fixed={"log": holders.Log(last)}),
    ):
        last.zero_()
        operator(x)
        assert last == 1
        with pytest.raises(Exception, match="is written, which a compiler cannot see"):
            torch.compile(lambda x, operator=operator: operator(x) or last + 1, backend="aot_eager", fullgraph=True)(x)
    silent = register("tests::note", holders.note, fixed={"log": holders.Log(None)})
    assert torch.compile(lambda x: silent(x) or x + 1, backend="aot_eager", fullgraph=True)(x) == 2


def test_an_operator_has_no_stream_of_its_own(k):
    with pytest.raises(cubec.LaunchError, match="set to a stream"):
        register("tests::bad", k.saxpy.using(stream=1))


def test_tuning_alone_needs_no_gradient(k):
    tuned = cubec.autotune(k.saxpy, {"cube_dim": [32, 64]})
    assert tuned.tune(1.0, random(5, grad=True), random(5))["cube_dim"] in (32, 64)


def test_a_cubec_tensor_compares_with_any_of_pytorchs():
    ours, theirs = cubec.device("interp").tensor([1.0, 2.0]), torch.tensor([1.0, 3.0], device=HOME)
    for other in theirs, theirs.bfloat16(), theirs.clone().requires_grad_():
        assert (ours == other).tolist() == [True, False]


def test_a_plain_launch_inside_a_compiled_function():
    saxpy = cubec.compile(KERNELS).saxpy

    @torch.compile(backend="eager")
    def step(x):
        y = x + 1
        saxpy(2.0, x, y)
        return cubec.ops.sum(y) * 2

    for count in 8, 8, 7, 8:
        assert step(torch.ones(count, device=HOME)).item() == 8 * count
