"""What `blocks.py` measures: the kernels of examples/blocks, with their inputs, their references and their peers.

To time a kernel alone, with other comptime values and hints:

  trial = Trial(CASES["attention"])
  work = trial.checked(trial.ours(m=128, cube_dim=256, stages=3))
  print(trial.rate(trial.times({"ours": work})["ours"]))
"""

import functools
import importlib.util
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from common import events
from figures import ROOT
from torch.nn import functional

import cubec
from cubec import ops
from cubec.cli.bench.checking import has_wrong_rows
from cubec.cli.bench.peers import with_each_back_end
from cubec.runtime import timing

EXAMPLES = ROOT / "examples/blocks"
TRITON, COMPILED, FLEX = "Triton", "torch.compile", "flex_attention"
_SCALES = {"GB/s": 1e9, "GFLOP/s": 1e9, "TFLOP/s": 1e12}
# Of each row's error over its length.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_HINTS = "cube_dim", "stages"


@dataclass(frozen=True)
class Job:
    """A kernel, and what it should compute."""

    # In examples/blocks, without the suffix.
    file: str
    kernel: str
    # From `randn` and the sizes, the kernel's arguments by name: a dictionary of inputs, and one of outputs.
    arguments: Callable
    # From the inputs, the outputs in PyTorch. It computes in f32, and rounds to the inputs' type.
    formula: Callable
    # From the inputs, the bytes or operations to count. By default, the bytes of all the arguments.
    work: Callable | None = None
    # The twin's list of configurations.
    configs: str = "CONFIGS"
    # Outputs that the kernel adds to. Clearing them is timed.
    sums: tuple[str, ...] = ()
    # From a result and the inputs, what it should be. For a job whose result is random.
    judge: Callable | None = None


@dataclass(frozen=True)
class Case:
    title: str
    job: Job
    sizes: dict
    unit: str
    # By peer. One with None is measured, and has no bar.
    bars: dict
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    # Comptime values and hints in place of the kernel's own. CUDA has none.
    settings: dict = field(default_factory=dict)


def load_kernel(job, **hints):
    """`hints` go into its `#[launch]`."""
    path = EXAMPLES / f"{job.file}.cube"
    if not hints:
        return getattr(cubec.load(path), job.kernel)

    def hinted(found):
        kept = re.sub(rf", (?:{'|'.join(hints)}) = \d+", "", found[1])
        return kept + "".join(f", {name} = {value}" for name, value in hints.items()) + found[2]

    text, count = re.subn(rf"(#\[launch\(.*)(\)\]\nkernel fn {job.kernel}\b)", hinted, path.read_text(encoding="utf-8"))
    assert count == 1, f"{job.kernel} does not follow its #[launch]"
    return getattr(cubec.compile(text), job.kernel)


def load_twin(job):
    spec = importlib.util.spec_from_file_location("twin", (EXAMPLES / job.file).with_name("twin.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _each_tensor(function, arguments):
    return {name: function(each) if torch.is_tensor(each) else each for name, each in arguments.items()}


def _as_torch(array):
    return torch.as_tensor(array.numpy() if isinstance(array, cubec.Tensor) else array)


class Trial:
    """A case with its arguments. A work is a function that takes nothing, and gives its outputs."""

    def __init__(self, case, device=None):
        self.case, self.job, self.device = case, case.job, device or cubec.device(case.device)
        self.place = "cpu" if self.device.is_cpu or self.device.api == "interp" else "cuda"

        def randn(*shape):
            return torch.randn(shape, device=self.place, dtype=case.dtype)

        torch.manual_seed(0)
        self.inputs, self.outputs = self.job.arguments(randn, **case.sizes)

    @functools.cached_property
    def expected(self):
        return self.job.formula(**_each_tensor(lambda x: x.float() if x.is_floating_point() else x, self.inputs))

    def spoiled_outputs(self):
        return _each_tensor(lambda x: torch.full_like(x, torch.nan), self.outputs)

    def on_device(self, arguments):
        """wgpu and OpenCL cannot use PyTorch's memory in place."""
        is_apart = self.device.api in ("wgpu", "opencl")
        return _each_tensor(lambda x: self.device.tensor(x.cpu()), arguments) if is_apart else arguments

    def launching(self, kernel, inputs, outputs):
        call, results = partial(kernel, **inputs, **outputs), tuple(outputs.values())
        sums = [outputs[name] for name in self.job.sums]

        def work():
            for each in sums:
                each.zero_()
            call()
            return results

        return work

    def ours(self, **settings):
        """`settings` are comptime values, `cube_dim` and `stages`."""
        settings = self.case.settings | settings
        hints = {name: settings.pop(name) for name in _HINTS if name in settings}
        kernel = partial(load_kernel(self.job, **hints).using(device=self.device), **settings)
        return self.launching(kernel, self.on_device(self.inputs), self.on_device(self.spoiled_outputs()))

    def theirs(self, peer, config=0):
        """`config` is a place in the twin's list."""
        if peer != TRITON:
            return _PEERS[peer](self)
        twin = load_twin(self.job)
        kernel = partial(getattr(twin, self.job.kernel), config=getattr(twin, self.job.configs)[config])
        return self.launching(kernel, self.inputs, self.spoiled_outputs())

    def checked(self, work):
        """Runs it once, and compares every row of every output."""
        results = [_as_torch(each).to(self.place).float() for each in work()]
        expected = self.job.judge(*results, **self.inputs) if self.job.judge else self.expected
        for name, result, right in zip(self.outputs, results, expected, strict=True):
            is_wrong = has_wrong_rows(result, right.reshape(result.shape), _TOLERANCES[self.case.dtype])
            assert not is_wrong, f"`{name}` is wrong"
        return work

    def times(self, works, rounds=12):
        """Seconds. On CUDA turns are short, since the card slows as it reaches its power limit."""
        if self.device.api == "cuda":
            return events().medians(works, rounds, calls=4)
        return timing.Clock(self.device.sync, pause=0.1 * self.device.is_cpu).medians(works, rounds)

    def rate(self, seconds):
        """In the case's unit."""
        held = sum(each.nbytes for each in (self.inputs | self.outputs).values() if torch.is_tensor(each))
        return (self.job.work(**self.inputs) if self.job.work else held) / seconds / _SCALES[self.case.unit]


def _softmax_arguments(randn, rows, columns):
    x = randn(rows, columns) * 3
    return {"x": x}, {"out": torch.empty_like(x)}


def _softmax(x):
    return (torch.softmax(x, -1),)


def _layer_norm_arguments(randn, rows, columns):
    x = randn(rows, columns) * 2 + 1
    mean, scale = x.new_empty(2, rows, dtype=torch.float32)
    inputs = {"x": x, "weight": randn(columns), "bias": randn(columns), "eps": 1e-5}
    return inputs, {"out": torch.empty_like(x), "mean": mean, "scale": scale}


def _layer_norm(x, weight, bias, eps):
    return torch.native_layer_norm(x, weight.shape, weight, bias, eps)


def _layer_norm_backward_arguments(randn, rows, columns):
    x, weight = randn(rows, columns) * 2 + 1, randn(columns)
    variance, mean = torch.var_mean(x.float(), 1, correction=0)
    # It has a mean, and a part along `x`, so that each term of `dx` counts.
    inputs = {"dout": randn(rows, columns) + x * weight, "x": x, "weight": weight, "mean": mean}
    dweight, dbias = x.new_empty(2, columns, dtype=torch.float32)
    return inputs | {"scale": variance.rsqrt()}, {"dx": torch.empty_like(x), "dweight": dweight, "dbias": dbias}


def _layer_norm_backward(dout, x, weight, mean, scale):
    # Only the shape and the type of the bias matter.
    statistics, bias = (mean[:, None], scale[:, None]), weight
    return torch.ops.aten.native_layer_norm_backward(dout, x, weight.shape, *statistics, weight, bias, [True] * 3)


def _cross_entropy_arguments(randn, rows, classes):
    logits = randn(rows, classes) * 3
    inputs = {"logits": logits, "labels": torch.randint(classes, (rows,), dtype=torch.int32, device=logits.device)}
    return inputs, {"loss": logits.new_empty(rows, dtype=torch.float32), "gradient": torch.empty_like(logits)}


def _cross_entropy(logits, labels):
    logs, labels = torch.log_softmax(logits.float(), 1), labels[:, None].long()
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    return -logs.gather(1, labels), (logs.exp() - is_label.float()).to(logits.dtype)


def _dropout_arguments(randn, rows, columns):
    x = randn(rows, columns)
    return {"x": x, "chance": 0.1, "seed": 7}, {"out": torch.empty_like(x)}


def _dropout(x, chance, seed):
    return (functional.dropout(x, chance),)


def _judge_dropout(out, x, chance, seed):
    """Each library draws its own numbers. So the share of zeros is checked, and that of neighbouring pairs of them."""
    is_dropped = (out == 0) & (x != 0)
    for found, share in (is_dropped, chance), (is_dropped[:, 1:] & is_dropped[:, :-1], chance**2):
        count = share * found.numel()
        assert abs(found.sum().item() - count) < 6 * math.sqrt(count), "the share of zeros is wrong"
    return (torch.where(is_dropped, 0, x.float() / (1 - chance)),)


def _rope_arguments(randn, tokens, heads, size):
    x = randn(tokens, heads, size)
    steps, positions = torch.arange(size // 2, device=x.device), torch.arange(4096, device=x.device)
    angles = positions[:, None] * 10000.0 ** (-2 * steps / size)
    inputs = {"x": x, "positions": torch.arange(tokens, dtype=torch.int32, device=x.device) % len(positions)}
    return inputs | {"cosines": angles.cos(), "sines": angles.sin()}, {"out": torch.empty_like(x)}


def _rope(x, positions, cosines, sines):
    (low, high), cosine, sine = x.float().chunk(2, -1), cosines[positions, None], sines[positions, None]
    return (torch.cat([(low * cosine - high * sine).to(x.dtype), (high * cosine + low * sine).to(x.dtype)], -1),)


def _swiglu_arguments(randn, rows, columns):
    gate = randn(rows, columns) * 2
    return {"gate": gate, "up": randn(rows, columns)}, {"out": torch.empty_like(gate)}


def _swiglu(gate, up):
    return (functional.silu(gate) * up,)


def _matmul_arguments(randn, size, by_columns=False):
    a, b = randn(size, size), randn(size, size)
    return {"a": a, "b": b.T if by_columns else b}, {"c": torch.empty_like(a)}


def _grouped_arguments(randn, rows, columns, depth, experts=8):
    a = randn(rows, depth)
    # The busiest expert may have three times the rows of the idlest.
    ends = (torch.rand(experts) + 0.5).cumsum(0)
    offsets = functional.pad((ends / ends[-1] * rows).round(), (1, 0)).to(a.device, torch.int32)
    return {"a": a, "b": randn(experts, columns, depth), "offsets": offsets}, {"out": a.new_empty(rows, columns)}


def _grouped(a, b, offsets):
    spans = itertools.pairwise(offsets.tolist())
    return (torch.cat([a[start:end] @ each.T for (start, end), each in zip(spans, b, strict=True)]),)


def _attention_arguments(randn, heads, length, size, **scalars):
    q, k, v = (randn(heads, length, size) for _ in range(3))
    inputs = {"q": q, "k": k, "v": v, "scale": math.log2(math.e) / math.sqrt(size)}
    return inputs | scalars, {"out": torch.empty_like(q)}


def _seen(q, is_causal, window):
    positions = torch.arange(q.shape[1], device=q.device)
    distance = positions[:, None] - positions
    return ((distance >= 0) | (not is_causal)) & (distance < (window or len(positions)))


def _attention(q, k, v, scale, cap=None, window=None, is_causal=True):
    is_hidden, heads = ~_seen(q, is_causal, window), []
    for queries, keys, values in zip(q, k, v, strict=True):
        scores = queries @ keys.T * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        heads.append(torch.softmax(scores.masked_fill(is_hidden, -torch.inf) * math.log(2), 1) @ values)
    return (torch.stack(heads),)


def _attention_job(file, kernel, is_causal=True):
    def operations(q, window=None, **_):
        return 4 * len(q) * q.shape[2] * _seen(q, is_causal, window).sum().item()

    return Job(f"attention/{file}", kernel, _attention_arguments, partial(_attention, is_causal=is_causal), operations)


def _paged_arguments(randn, sequences, heads, key_heads, longest, size):
    q, pages = randn(sequences, heads, size), sequences * longest // 16
    inputs = {
        "q": q,
        "k": randn(pages, key_heads, 16, size),
        "v": randn(pages, key_heads, 16, size),
        "table": torch.randperm(pages, dtype=torch.int32, device=q.device).view(sequences, -1),
        "lengths": torch.randint(longest // 4, longest + 1, (sequences,), dtype=torch.int32, device=q.device),
        "scale": math.log2(math.e) / math.sqrt(size),
    }
    return inputs, {"out": torch.empty_like(q)}


def _paged(q, k, v, table, lengths, scale):
    results = []
    for queries, pages, length in zip(q, table, lengths.tolist(), strict=True):
        keys, values = (each[pages].transpose(0, 1).flatten(1, 2)[:, :length] for each in (k, v))
        scores = queries.unflatten(0, (len(keys), -1)) @ keys.mT * scale
        results.append((torch.softmax(scores * math.log(2), -1) @ values).flatten(0, 1))
    return (torch.stack(results),)


def _paged_bytes(k, lengths, **_):
    """Of the keys and the values in use."""
    return 2 * lengths.sum().item() * k[0, :, 0].nbytes


SOFTMAX = Job("softmax/softmax", "softmax", _softmax_arguments, _softmax)
LAYER_NORM = Job("layer_norm/layer_norm", "layer_norm", _layer_norm_arguments, _layer_norm)
LAYER_NORM_BACKWARD = Job(
    "layer_norm/layer_norm",
    "layer_norm_backward",
    _layer_norm_backward_arguments,
    _layer_norm_backward,
    configs="BACKWARD_CONFIGS",
    sums=("dweight", "dbias"),
)
CROSS_ENTROPY = Job("cross_entropy/cross_entropy", "cross_entropy", _cross_entropy_arguments, _cross_entropy)
DROPOUT = Job("dropout/dropout", "dropout", _dropout_arguments, _dropout, judge=_judge_dropout)
ROPE = Job("rope/rope", "rope", _rope_arguments, _rope)
SWIGLU = Job("swiglu/swiglu", "swiglu", _swiglu_arguments, _swiglu)
MATMUL = Job("matmul/matmul", "matmul", _matmul_arguments, lambda a, b: (a @ b,), lambda a, b: 2 * len(a) * b.numel())
GROUPED = Job(
    "grouped_matmul/grouped_matmul",
    "grouped_matmul",
    _grouped_arguments,
    _grouped,
    lambda a, b, offsets: 2 * a.numel() * b.shape[1],
)
ATTENTION = _attention_job("attention", "attention")
FULL = _attention_job("variants", "full_attention", is_causal=False)
CAPPED = _attention_job("variants", "capped_attention")
WINDOWED = _attention_job("variants", "windowed_attention")
PAGED = Job("paged_decoding/paged_decoding", "paged_decoding", _paged_arguments, _paged, _paged_bytes)


def _compiled(function):
    # Otherwise PyTorch stops compiling after a few cases, and runs them eagerly.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _into_output(trial, function, arrays):
    """A peer that takes the inputs in order, and `out`. `arrays` makes its kind of array from a dictionary of ours."""
    inputs, (out,) = arrays(trial.inputs).values(), arrays(trial.spoiled_outputs()).values()
    return lambda: (function(*inputs, out=out),)


def _cudnn(trial):
    attend = partial(functional.scaled_dot_product_attention, is_causal=trial.job is not FULL)
    work = partial(with_each_back_end(attend)["cuDNN"], *(trial.inputs[name][None] for name in "qkv"))
    return lambda: (work()[0],)


def _flex(trial):
    """Causal with a soft cap, written as its documentation has it."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    arrays, cap = [trial.inputs[name][None] for name in "qkv"], trial.inputs["cap"] * math.log(2)
    length = arrays[0].shape[2]
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, length, length, trial.place)

    def capped(score, batch, head, query, key):
        return cap * torch.tanh(score / cap)

    attend = _compiled(flex_attention)
    return lambda: (attend(*arrays, score_mod=capped, block_mask=mask)[0],)


# From a trial, the peer's work.
_PEERS = {
    COMPILED: lambda trial: partial(_compiled(trial.job.formula), **trial.inputs),
    "PyTorch eager": lambda trial: partial(trial.job.formula, **trial.inputs),
    "cuBLAS": lambda trial: _into_output(trial, torch.mm, dict),
    "NumPy": lambda trial: _into_output(trial, np.matmul, partial(_each_tensor, torch.Tensor.numpy)),
    "cubec.ops": lambda trial: _into_output(trial, getattr(ops, trial.job.kernel), trial.on_device),
    "cuDNN": _cudnn,
    FLEX: _flex,
}


def _memory_bound(title, job, **sizes):
    shape = " x ".join(map(str, sizes.values()))
    return Case(f"{title}, bf16 {shape}", job, sizes, "GB/s", {TRITON: 0.98, COMPILED: 0.98})


def _matmul_case(order, by_columns):
    title, sizes = f"Matmul, bf16 4096 x 4096 x 4096, B by {order}", {"size": 4096, "by_columns": by_columns}
    return Case(title, MATMUL, sizes, "TFLOP/s", {"cuBLAS": 0.95, TRITON: None})


def _attention_case(title, job, bars, **scalars):
    sizes = {"heads": 64, "length": 4096, "size": 128} | scalars
    return Case(f"{title}, bf16 64 x 4096 x 128", job, sizes, "TFLOP/s", bars)


def _in_f32(title, job, device, sizes, unit, bars, **settings):
    shape = " x ".join(map(str, [sizes["size"]] * 3 if job is MATMUL else sizes.values()))
    return Case(f"{title}, f32 {shape}", job, sizes, unit, bars, device, torch.float32, settings)


MEMORY_BOUND = {
    "softmax": _memory_bound("Softmax", SOFTMAX, rows=32768, columns=4096),
    "softmax_5001": _memory_bound("Softmax", SOFTMAX, rows=32768, columns=5001),
    "layer_norm": _memory_bound("Layer norm", LAYER_NORM, rows=32768, columns=4096),
    "layer_norm_backward": _memory_bound("Layer norm backward", LAYER_NORM_BACKWARD, rows=32768, columns=4096),
    "cross_entropy_50257": _memory_bound("Cross-entropy", CROSS_ENTROPY, rows=4096, classes=50257),
    "cross_entropy_128256": _memory_bound("Cross-entropy", CROSS_ENTROPY, rows=4096, classes=128256),
    "dropout": _memory_bound("Dropout", DROPOUT, rows=32768, columns=4096),
    "rope": _memory_bound("RoPE", ROPE, tokens=32768, heads=32, size=128),
    "swiglu": _memory_bound("SwiGLU", SWIGLU, rows=8192, columns=14336),
}
CASES = MEMORY_BOUND | {
    "matmul": _matmul_case("rows", False),
    "matmul_by_columns": _matmul_case("columns", True),
    "grouped_matmul": Case(
        "Matmul of 8 experts, bf16 8192 x 4096 x 4096",
        GROUPED,
        {"rows": 8192, "columns": 4096, "depth": 4096},
        "TFLOP/s",
        {TRITON: 1.0},
    ),
    "attention": _attention_case("Attention, causal", ATTENTION, {TRITON: 1.08, "cuDNN": 1.0}),
    "full_attention": _attention_case("Attention", FULL, {TRITON: 1.08, "cuDNN": 1.0}),
    # A cap low enough to change these scores, so that the check sees it.
    "capped_attention": _attention_case("Attention, soft cap", CAPPED, {FLEX: 1.5, TRITON: None}, cap=5.0),
    "windowed_attention": _attention_case("Attention, window of 1024", WINDOWED, {TRITON: 1.0}, window=1024),
    "paged_decoding": Case(
        "Paged decoding, bf16 128 x 32 x 128, 8 key heads, 1024 to 4096 keys",
        PAGED,
        {"sequences": 128, "heads": 32, "key_heads": 8, "longest": 4096, "size": 128},
        "GB/s",
        {TRITON: 1.0},
    ),
}
# The keywords at the end of each are its settings.
_WIDE, _NARROW = {"rows": 32768, "columns": 4096}, {"rows": 1024, "columns": 4096}
CASES |= {
    "wgpu_matmul": _in_f32(
        "Matmul on wgpu", MATMUL, "wgpu", {"size": 4096}, "TFLOP/s", {"cubec.ops": 0.9}, m=128, n=128
    ),
    "wgpu_softmax": _in_f32("Softmax on wgpu", SOFTMAX, "wgpu", _WIDE, "GB/s", {"cubec.ops": 0.9}),
    "cpu_matmul": _in_f32("Matmul on a CPU", MATMUL, "opencl", {"size": 1536}, "GFLOP/s", {"NumPy": 0.6}, m=128, n=256),
    "cpu_softmax": _in_f32("Softmax on a CPU", SOFTMAX, "opencl", _NARROW, "GB/s", {"PyTorch eager": 1.0}),
    "cpu_layer_norm": _in_f32("Layer norm on a CPU", LAYER_NORM, "opencl", _NARROW, "GB/s", {"PyTorch eager": 1.0}),
}


def resized(name, **sizes):
    return replace(CASES[name], sizes=CASES[name].sizes | sizes)
