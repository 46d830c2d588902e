"""`ops.attention` as a user calls it. Cases share kernels where they can, since compiling takes most of the time."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.attention_reference import assert_close, normal, poison, reference

import cubec
from cubec import ops
from cubec.library.ops.operands import kernels


@pytest.fixture
def gpu(device):
    if device == "interp" or cubec.device(device).is_cpu:
        pytest.skip("too large for a CPU")
    return cubec.device(device)


@pytest.fixture
def torch(gpu):
    if gpu.api != "cuda":
        pytest.skip("PyTorch's tensors are for CUDA")
    return pytest.importorskip("torch")


def test_masks_groups_and_lengths(fast_device):
    for queries, keys, causal, scale in (
        (70, 70, True, None),
        (9, 45, True, 0.1),
        (45, 9, True, -0.2),
        (33, 130, False, 0),
    ):
        q, k, v = normal("f32", (2, 4, queries, 64), (2, 2, keys, 64), (2, 2, keys, 64))
        assert_close(
            ops.attention(q, k, v, causal, scale, device=fast_device), reference(q, k, v, causal, scale), "f32"
        )


def test_other_ranks_and_broadcast_batches(fast_device):
    q, k, v = normal("f32", (2, 1, 2, 12, 64), (1, 3, 1, 20, 64), (1, 3, 1, 20, 64))
    expected = reference(q, k, v)
    assert_close(ops.attention(q, k, v, device=fast_device), expected, "f32")
    assert_close(ops.attention(q[1, 0], k[0, 2], v[0, 2], device=fast_device), expected[1, 2], "f32")
    assert_close(ops.attention(q[1, 0, 1], k[0, 2, 0], v[0, 2, 0], device=fast_device), expected[1, 2, 1], "f32")


def test_empty_arrays(fast_device):
    for shape in (0, 2, 12, 64), (1, 0, 12, 64), (1, 2, 0, 64):
        assert ops.attention(*normal("f32", shape, shape, shape), device=fast_device).shape == shape
    q, k, v = normal("f32", (1, 2, 12, 64), (1, 2, 0, 64), (1, 2, 0, 64))
    assert_array_equal(ops.attention(q, k, v, device=fast_device), np.zeros_like(q))
    q, k, v = normal("f32", (1, 2, 12, 0), (1, 2, 5, 0), (1, 2, 5, 64))
    assert_close(ops.attention(q, k, v, device=fast_device), reference(q, k, v), "f32")


def test_an_infinite_value_near_the_end_of_a_cache_stays_infinite(fast_device):
    q, k, v = normal("f32", (1, 2, 12, 64), (1, 2, 80, 64), (1, 2, 80, 64))
    poison(k, 70), poison(v, 70)
    v[0, 0, 60, 3] = np.inf
    result = ops.attention(q, k, v, key_length=70, device=fast_device)
    assert_close(result, reference(q, k, v, key_length=70), "f32")
    assert np.isposinf(result[0, 0, :, 3]).all()


def test_decoding_from_a_cache_compiles_once(fast_device):
    device = cubec.device(fast_device)
    q, k, v = normal("f32", (1, 2, 1, 64), (1, 2, 600, 64), (1, 2, 600, 64))
    poison(k, 590), poison(v, 590)
    arrays, out = [device.tensor(each) for each in (q, k, v)], device.empty(q.shape, "f32")
    module, counts = kernels("attention/attention"), set()

    def variants():
        return sum(len(each._launcher._variants) for each in (module.by_rows, module.in_blocks))

    for length in 590, 0, 1, 128, 129, 333:
        assert ops.attention(*arrays, True, key_length=length, out=out) is out
        assert_close(out.numpy(), reference(q, k, v, True, key_length=length), "f32")
        counts.add(variants())
    assert len(counts) == 1
    sliced = ops.attention(arrays[0], *(each[:, :, :555] for each in arrays[1:]))
    assert_close(sliced.numpy(), reference(q, k, v, key_length=555), "f32")
    assert {variants()} == counts
    with pytest.raises(cubec.LaunchError, match="`key_length` is 601, and `k` has 600 keys"):
        ops.attention(*arrays, True, key_length=601, out=out)


def test_a_repeated_call_still_refuses_to_work_in_place(fast_device):
    q, k, v, out = map(cubec.device(fast_device).tensor, normal("f32", *[(1, 2, 12, 64)] * 4))
    ops.attention(q, k, v, out=out)
    with pytest.raises(cubec.LaunchError, match="`out` is the same memory as `v`"):
        ops.attention(q, k, v, out=v)


def test_odd_sizes_strides_and_a_host_result(fast_device):
    q, k, v = normal("bf16", (2, 11, 2, 5), (2, 1, 5, 37), (2, 1, 37, 14))
    q, k, v, out = q.swapaxes(1, 2), k.swapaxes(2, 3), v[..., ::-2], np.empty((7, 11, 2, 2), q.dtype).T
    lengths = np.array([37, 6])
    assert ops.attention(q, k, v, True, key_length=lengths, out=out, device=fast_device) is out
    assert_close(out, reference(q, k, v, True, key_length=lengths), "bf16")


X = np.ones((2, 4, 3, 8), "f4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": [1.0]}, "`q` must be an array, not a list"),
        (dict.fromkeys("qkv", X.astype("i4")), "attention takes f16, bf16, f32, and `q` holds i32"),
        ({"v": X.astype("f2")}, "`q` holds f32 and `v` holds f16"),
        ({"q": X[0]}, "the same number of axes"),
        ({"q": X[..., :4]}, "head sizes of `q` and `k` differ"),
        ({"v": X[:, :, :2]}, "may differ only in their last axis"),
        ({"k": X[:, :3], "v": X[:, :3]}, "do not divide"),
        ({"q": np.ones((3, 4, 3, 8), "f4")}, "do not broadcast"),
        ({"causal": X > 0}, "`causal` must be True or False"),
        ({"scale": np.inf}, "`scale` must be a finite number"),
        ({"scale": np.nan}, "`scale` must be a finite number"),
        ({"scale": "1"}, "`scale` must be a finite number"),
        ({"key_length": -1}, "`key_length` is -1"),
        ({"key_length": 2.0}, "`key_length` must be an integer or an array"),
        ({"key_length": np.array([1, 4])}, "`key_length` holds 4, and `k` has 3 keys"),
        ({"key_length": np.array([1, 2, 3])}, "in the batch's shape"),
        ({"out": X[:1].copy()}, "`out` must hold f32 of shape"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(cubec.LaunchError, match=message):
        ops.attention(**{"q": X, "k": X, "v": X, "device": "interp"} | changes)


@pytest.mark.parametrize("name", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (128, 128), (80, 40), (256, 256), (300, 7)])
def test_head_sizes(gpu, name, depth, width):
    for queries, keys, causal in (700, 700, True), (300, 1111, False), (1, 3000, False):
        q, k, v = normal(name, (2, 6, queries, depth), (2, 2, keys, depth), (2, 2, keys, width))
        assert_close(ops.attention(q, k, v, causal, device=gpu), reference(q, k, v, causal), name)


@pytest.mark.parametrize("queries", [1, 5, 200])
def test_each_batch_has_its_own_length(gpu, queries):
    lengths = np.array([2500, 0, 3, 129, 1024], "i4")
    q, k, v = normal("f16", (5, 4, queries, 128), (5, 1, 2500, 128), (5, 1, 2500, 128))
    poison(k, lengths), poison(v, lengths)
    # On the device they cannot be checked, and are clamped.
    arrays, given = [gpu.tensor(each) for each in (q, k, v)], gpu.tensor(np.array([9999, -1, 3, 129, 1024], "i4"))
    first, second = (ops.attention(*arrays, True, key_length=given).numpy() for _ in range(2))
    assert_close(first, reference(q, k, v, True, key_length=lengths), "f16")
    assert_array_equal(first, second)


@pytest.mark.parametrize("causal", [False, True])
def test_many_jobs_for_each_cube_agree_with_pytorch(torch, causal):
    fused = torch.randn(3, 1500, 3, 20, 128, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).bfloat16()
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    for keys in 1500, 900:
        arrays = q, k[:, :, :keys], v[:, :, :keys]
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(each.float() for each in arrays), is_causal=causal
        )
        first, second = (ops.attention(*arrays, causal) for _ in range(2))
        assert_close(first.float().cpu().numpy(), expected.cpu().numpy(), "bf16")
        assert torch.equal(first, second)


def test_a_graph_follows_a_length_on_the_device(torch):
    host = normal("f16", (1, 8, 1, 64), (1, 2, 2048, 64), (1, 2, 2048, 64))
    q, k, v = (torch.from_numpy(each).cuda() for each in host)
    length, graph = torch.tensor(1, device="cuda"), torch.cuda.CUDAGraph()
    ops.attention(q, k, v, key_length=length)
    with torch.cuda.graph(graph):
        out = ops.attention(q, k, v, key_length=length)
    for count in 2048, 77:
        length.fill_(count)
        graph.replay()
        assert_close(out.cpu().numpy(), reference(*host, key_length=count), "f16")
