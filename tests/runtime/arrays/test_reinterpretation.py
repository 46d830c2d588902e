"""`Tensor.view`: the same bytes as another type."""

import gc
import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec
from cubec import ops

SOURCE = """
    #[launch(over = out.shape())]
    kernel fn convert<A: Scalar, B: Scalar>(x: &Tensor<A>, out: &mut Tensor<B>) { out[POS] = x[POS] as B; }
    #[launch(units = out.lines())]
    kernel fn in_lines<A: Scalar, B: Scalar>(x: &Array<Line<A>>, out: &mut Array<Line<B>>) {
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] as B;
    }
    #[launch(over = c.shape(), block = (16, 16))]
    kernel fn product(a: &Tensor<f16>, b: &Tensor<f16>, c: &mut Tensor<f32>) {
        c.store(a.load::<16, 32>((POS.0, 0)) @ b.load::<32, 16>((0, POS.1)), POS);
    }
    #[launch(units = x.len())]
    kernel fn total(x: &Array<u8>, sum: &mut Array<Atomic<i32>>) { sum[0].fetch_add(x[ABSOLUTE_POS] as i32); }
    #[launch(units = x.len() - 1)]
    kernel fn shift(x: &Array<u32>, out: &mut Array<u32>) { out[ABSOLUTE_POS] = x[ABSOLUTE_POS + 1]; }
    #[launch(units = a.len())]
    kernel fn truth(a: &Array<bool>, b: &Array<bool>, out: &mut Array<u32>) {
        let (x, y) = (a[ABSOLUTE_POS], b[ABSOLUTE_POS]);
        out[ABSOLUTE_POS] = x as u32 + 2 * (x == y) as u32 + 4 * (x & y) as u32 + 8 * (x ^ y) as u32 + 16 * (!x) as u32;
    }
"""
TYPES = ["u1", ml_dtypes.float8_e4m3fn, "f2", ml_dtypes.bfloat16, "i4", "f4"]
CUTS = [np.s_[:], np.s_[1:, ::2], np.s_[..., 4:], np.s_[2], np.s_[:, None, 1, :4], np.s_[3:], np.s_[..., :0]]


@pytest.fixture
def k(build):
    return build(SOURCE)


def test_a_view_matches_numpy(gpu):
    for old in TYPES:
        host = np.random.default_rng(0).integers(0, 256, (3, 5, 8 * np.dtype(old).itemsize), "u1").view(old)
        tensor = gpu.tensor(host)
        for new, cut in itertools.product(TYPES, CUTS):
            ours, theirs = tensor[cut].view(new), host[cut].view(new)
            assert (ours.shape, ours.dtype, ours.numpy().tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())
            assert ours.view(old).numpy().tobytes() == theirs.tobytes()


def test_axes_that_are_never_stepped_along_may_have_any_stride(gpu):
    host = np.arange(35, dtype="u2").reshape(5, 7)
    tensor = gpu.tensor(host)
    assert_array_equal(tensor.T[::2].view("i16").numpy(), host.T[::2])
    assert_array_equal(tensor[2:3, :6].view("u32").numpy(), host[2:3, :6].view("u4"))
    assert_array_equal(tensor.T[:, :1].view("u8").numpy(), host.T[:, :1].view("u1"))
    assert tensor[1, 1].view("i16").numpy() == 8
    assert tensor[1][:0].view("u32").numpy().shape == (0,)


@pytest.mark.parametrize(
    ("cut", "dtype", "words"),
    [
        (np.s_[0, 0], "u8", "no axis"),
        (np.s_[:], "u32", "last axis has 14 bytes"),
        (np.s_[:, ::2], "u8", "stride 2, not 1"),
        (np.s_[:, :6], "u32", "axis 0 is 14 bytes"),
        (np.s_[1, :6], "u32", "address is not a multiple of 4"),
    ],
)
def test_views_that_are_refused(gpu, cut, dtype, words):
    with pytest.raises(ValueError, match=words) as caught:
        gpu.zeros((5, 7), "u16")[cut].view(dtype)
    assert isinstance(caught.value, cubec.LaunchError)


def test_a_view_needs_a_type_that_the_device_has(gpu):
    x = gpu.tensor(np.uint32([0, 0x3FF00000]))
    with pytest.raises(cubec.LaunchError, match="not a scalar type"):
        x.view("datetime64[s]")
    if "f64" in gpu.features:
        assert float(x.view("f64")) == 1
    else:
        with pytest.raises(cubec.UnsupportedError, match="has no `f64`"):
            x.view("f64")


def test_a_view_shares_its_memory_and_keeps_it(gpu, k):
    x = gpu.zeros(4, "f32")
    k.convert(np.uint32([0x3F80, 0xC000]), x.view("u16")[1::4])
    assert x.numpy().tolist() == [1, 0, -2, 0]
    signs, x = x.view("i32").view("u8")[3::4], None
    gc.collect()
    others = [gpu.tensor(np.full(4, 7, "f4")) for _ in range(8)]
    assert signs.numpy().tolist() == [0x3F, 0, 0xC0, 0] and all((each == 7).all() for each in others)
    assert int(ops.max(signs)) == 0xC0


@pytest.mark.parametrize(("old", "new"), [("u1", "f4"), ("f4", "f2"), ("i4", "f4"), ("?", "i2"), ("i8", "u2")])
def test_one_launch_reads_and_writes_parts_of_a_buffer_as_two_types(gpu, k, old, new):
    if old == "i8" and "i64" not in gpu.features:
        pytest.skip("the device has no i64")
    old, new = np.dtype(old), np.dtype(new)
    # The later ones are traced.
    for kernel, start in itertools.product((k.convert, k.in_lines), (512, 1024, 528)):
        host = np.zeros(2048, "u1")
        host.view(old)[:48] = np.arange(48) % 5
        whole = gpu.tensor(host)
        kernel(whole.view(old)[:48], whole[start:].view(new)[:48])
        host[start:].view(new)[:48] = host.view(old)[:48]
        assert_array_equal(whole.numpy(), host)


def test_fields_of_two_types_may_interleave(gpu, k):
    rows = np.zeros(40, [("count", "u1"), ("unused", "u1"), ("half", "f2")])
    rows["count"], rows["unused"] = range(40), 9
    words = gpu.tensor(rows.view("u4"))
    k.convert(words.view("u8")[::4], words.view("f16")[1::2])
    rows["half"] = rows["count"]
    assert_array_equal(words.numpy(), rows.view("u4"))


def test_a_block_kernel_and_an_operation_on_parts_of_one_buffer(gpu, k):
    host = np.random.default_rng(0).integers(-3, 4, (2, 32, 32)).astype("f2")
    for multiply in k.product, lambda a, b, c: ops.matmul(a, b, out=c):
        whole = gpu.tensor(np.concatenate([host, np.zeros_like(host)]))
        multiply(whole[0], whole[1], c := whole[2:].view("f32").reshape(32, 32))
        assert_array_equal(c.numpy(), host[0] @ host[1])


def test_an_atomic_beside_another_type(gpu, k):
    whole = gpu.tensor(np.uint8([0] * 4 + [*range(60)]))
    k.total(whole[4:], whole.view("i32")[:1])
    assert whole.view("i32").numpy()[0] == sum(range(60))


def test_views_that_overlap_are_refused_unless_they_are_the_same(gpu, k):
    x = gpu.tensor(np.arange(8, dtype="f4"))
    for _ in range(3):
        k.convert(x.view("u32"), x.view("i32").view("u32"))
        k.convert(x, gpu.empty(8, "u32"))
        for given, out in (x, x.view("u32")), (x[:2], x.view("u8")[7:9]):
            with pytest.raises(cubec.LaunchError, match="`x` overlaps `out`"):
                k.convert(given, out)
    assert x.numpy().tolist() == list(range(8))


def test_the_interpreter_finds_a_race_between_views():
    k, x = cubec.compile(SOURCE), cubec.device("interp").zeros(8, "u32")
    floats = cubec.device("interp").zeros(8, "f32")
    for pair in (x, x.view("f32").view("u32")), (floats.view("u32"), floats.view("u8").view("u32")):
        with pytest.raises(cubec.KernelError, match="data race"):
            k.shift(*pair)


def test_any_byte_but_zero_is_true(gpu, k):
    a, b = np.uint8([*itertools.product([0, 1, 2, 128, 255], repeat=2)]).T
    out, x, y = gpu.empty(25, "u32"), a != 0, b != 0
    k.truth(gpu.tensor(a).view("bool"), gpu.tensor(b).view("bool"), out)
    assert_array_equal(out.numpy(), x + 2 * (x == y) + 4 * (x & y) + 8 * (x ^ y) + 16 * ~x)
