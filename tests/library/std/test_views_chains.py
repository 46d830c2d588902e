"""Chains of the library's layouts against NumPy. A model holds each position's place in the buffer, or -1."""

import os
from math import prod

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec
from cubec import layout

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

k = cubec.compile("""
    #[launch(over = out.shape_in_lines())]
    kernel fn read<C>(x: &View<Line<i32>, C>, out: &mut View<Line<i32>, C>, width: &mut Array<u32>) {
        out[POS] = x.read_or(POS, Line::splat(-1));
        if ABSOLUTE_POS == 0 { width[0] = LINE_SIZE as u32; }
    }
    #[launch(over = x.shape_in_lines())]
    kernel fn add<C>(x: &View<Line<i32>, C>, out: &mut View<Line<i32>, C>) { out[POS] += x[POS]; }
""")
CHAINS = int(os.environ.get("CUBEC_TEST_CHAINS", "20"))


def taken(model, offsets):
    """From a model of one axis. What lies past its end is rejected."""
    return np.append(model, -1)[np.minimum(offsets, model.size)]


def plain(model, shape):
    return layout.plain(shape), taken(model, np.arange(prod(shape)).reshape(shape))


def strided(model, shape, strides, offset):
    return layout.strided(shape, strides, offset), taken(model, offset + np.tensordot(strides, np.indices(shape), 1))


def tiled(model, shape, tile):
    tiles = [-(-extent // size) for extent, size in zip(shape, tile, strict=True)]
    order = [axis + half for axis in range(len(shape)) for half in (0, len(shape))]
    offsets = (
        np.arange(prod(tiles) * prod(tile)).reshape(*tiles, *tile).transpose(order).reshape(np.multiply(tiles, tile))
    )
    return layout.tiled(shape, tile), taken(model, offsets[tuple(map(slice, shape))])


def swizzled(model, bits, base, shift):
    offsets = np.arange(-(-model.size // 2 ** (bits + base)) * 2 ** (bits + base))
    moved = offsets ^ (offsets // 2 ** (base + shift) % 2**bits * 2**base)
    return layout.swizzled(offsets.size, bits, base, shift), taken(model, moved)


def permuted(model, axes):
    return layout.permuted(model.shape, axes), model.transpose(axes)


def broadcast(model, shape):
    return layout.broadcast(model.shape, shape), np.broadcast_to(model, shape)


def sliced(model, origin, shape, step):
    spans = [slice(start, start + count * each, each) for start, count, each in zip(origin, shape, step, strict=True)]
    longer = np.pad(model, [(0, span.stop) for span in spans], constant_values=-1)
    return layout.slice(origin, shape, step), longer[tuple(spans)]


def padded(model, before, after, mode):
    border = {"mode": "edge"} if mode == "clamp" else {"constant_values": -1}
    return layout.padded(model.shape, before, after, mode), np.pad(model, np.transpose([before, after]), **border)


def im2col(model, kernel, stride, padding, dilation):
    images = np.pad(model, [(0, 0), (padding[0],) * 2, (padding[1],) * 2, (0, 0)], constant_values=-1)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(images, spans, (1, 2))
    patches = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]].transpose(0, 1, 2, 4, 5, 3)
    return layout.im2col(model.shape, kernel, stride, padding, dilation), patches.reshape(prod(patches.shape[:3]), -1)


def is_refused_for_repeats(buffer, model, layouts):
    try:
        k.add.emit("opencl", model.astype("i4"), cubec.view(buffer.copy(), *layouts))
    except cubec.LaunchError as error:
        assert "repeats an element" in str(error)
        assert {each._definition.name for each in layouts} & {"Broadcast", "Clamped", "Im2col", "Strided"}
        return True
    return False


def check(device, buffer, model, layouts):
    """`buffer` holds each element's own place. Gives the width of the lines."""
    out, width = np.full(model.shape, -2, "i4"), np.zeros(1, "u4")
    k.read.using(device=device)(cubec.view(buffer, *layouts), out, width)
    assert_array_equal(out, model)
    places = model[model >= 0]
    # A layout that is known to repeat is refused, even where a later one leaves only distinct elements.
    if np.unique(places).size == places.size and not is_refused_for_repeats(buffer, model, layouts):
        written, expected = buffer.copy(), buffer.copy()
        expected.ravel()[places] += 1000 + places
        k.add.using(device=device)((1000 + model).astype("i4"), cubec.view(written, *layouts))
        assert_array_equal(written, expected)
    return width[0]


def chained(shape, steps):
    buffer = model = np.arange(prod(shape), dtype="i4").reshape(shape)
    layouts = []
    for step, *arguments in steps:
        made, model = step(model, *arguments)
        layouts.append(made)
    return buffer, model, layouts


WIDE = {
    "memory orders": ((512,), [(swizzled, 2, 2, 3), (tiled, (14, 24), (3, 8)), (sliced, (1, 4), (8, 24), (2, 1))]),
    "strides and borders": (
        (400,),
        [(strided, (3, 4, 8), (128, 12, 1), 4), (permuted, (1, 0, 2)), (padded, (1, 0, 4), (0, 2, 8), "zero")],
    ),
    "repeats": (
        (240,),
        [
            (plain, (1, 5, 6, 8)),
            (broadcast, (2, 5, 6, 8)),
            (padded, (0, 1, 2, 0), (0, 1, 0, 0), "clamp"),
            (im2col, (3, 2), (2, 1), (1, 1), (1, 2)),
        ],
    ),
}


@pytest.mark.parametrize("case", WIDE)
@pytest.mark.in_turn
def test_every_layout_keeps_wide_lines(device, case):
    assert check(device, *chained(*WIDE[case])) >= 4


def test_fifty_layers():
    steps = [(padded, (1, 0), (0, 0), "zero"), (permuted, (1, 0))] * 25
    check("interp", *chained((2, 3), steps))


@st.composite
def chains(draw):
    def each(rank, *choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    def shape(rank):
        return *each(rank - 1, 2, 1, 3, 5), *each(1, 8, 4, 12, 1, 6, 7)

    def step(model):
        rank, new = model.ndim, draw(st.integers(1, 4))
        options = {
            permuted: lambda: [draw(st.permutations(range(rank)))],
            broadcast: lambda: [each(draw(st.integers(0, 1)), 2, 3) + tuple(n if n > 1 else 4 for n in model.shape)],
            sliced: lambda: [each(rank, 0, 0, 1, 4), shape(rank), each(rank, 1, 1, 1, 2, 3)],
            padded: lambda: [each(rank, 0, 0, 1, 4), each(rank, 0, 0, 2, 4), *each(1, "zero", "clamp")],
        }
        if rank == 1:
            options[plain] = lambda: [shape(new)]
            options[strided] = lambda: [shape(new), each(new - 1, 8, 0, 3, 20) + each(1, 1, 1, 2), *each(1, 0, 4, 1)]
            options[tiled] = lambda: [shape(new), each(new, 4, 1, 2, 3)]
            options[swizzled] = lambda: each(2, 1, 2, 0) + each(1, 2, 3)
        if rank == 4 and min(model.shape[1:3]) >= 3:
            options[im2col] = lambda: [each(2, 2, 1), each(2, 1, 2), each(2, 0, 1), each(2, 1, 2)]
        chosen = draw(st.sampled_from(list(options)[::-1]))
        return chosen, *options[chosen]()

    first, steps = draw(st.sampled_from([(192,), (61,), (6, 8), (3, 2, 5), (2, 4, 3, 4)])), []
    for _ in range(draw(st.integers(1, 6))):
        if (model := chained(first, steps)[1]).size < 5000:
            steps.append(step(model))
    return first, steps


def test_random_chains(device):
    """CUBEC_TEST_CHAINS sets how many the interpreter runs. A device, whose compiler is slow, runs a fifth of them."""

    @hypothesis.settings(
        max_examples=CHAINS if device == "interp" else CHAINS // 5,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.seed(device)
    @hypothesis.given(chains())
    def run(chain):
        check(device, *chained(*chain))

    run()


def test_a_linear_view_reads_and_writes_in_order(device):
    gpu, host = cubec.device(device), np.arange(4 * 6 * 16, dtype="i4").reshape(4, 6, 16)
    cuts = [(lambda a: a, 4), (lambda a: a[:, :, 4:12], 4), (lambda a: a[::2, 1:6, :7].T, 1), (lambda a: a[1, :, 3], 1)]
    for cut, least in cuts:
        tensor, out, width = gpu.tensor(host), np.zeros(cut(host).size, "i4"), np.zeros(1, "u4")
        k.read(layout.linear(cut(tensor)), out, width)
        assert_array_equal(out, cut(host).ravel())
        assert width[0] >= least
        k.add(out, layout.linear(cut(tensor)))
        expected = host.copy()
        cut(expected)[...] *= 2
        assert_array_equal(tensor.numpy(), expected)


def test_a_linear_view_divides_only_where_it_must():
    x = cubec.device("interp").zeros((4, 6, 16), "i32")
    for part, divisions in (x, 0), (x[:, :, ::2], 0), (x[:, :, :8], 1), (x[:, :5, :8], 2):
        out = np.zeros(part.size, "i4")
        assert k.add.emit("cuda", layout.linear(part), out).count("__umulhi") == divisions


X = np.zeros((4, 6), "i4")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: layout.plain((2, -1)), "`shape` must be a whole number from 0"),
        (lambda: layout.strided((2, 3), (1,)), "`strides` needs one number for each of 2 axes"),
        (lambda: layout.strided((3, 3), (2**62, 1)), "reach past any buffer"),
        (lambda: layout.permuted((2, 3), (1, 1)), "each of 2 axes once"),
        (lambda: layout.broadcast((2, 3), (4, 3)), "cannot be broadcast"),
        (lambda: layout.slice(0, (2, 3), 0), "`step` must be a whole number from 1"),
        (lambda: layout.tiled((2, 3), (0, 1)), "`tile` must be"),
        (lambda: layout.swizzled(64, 3, 0, 2), "`shift` is at least its `bits`"),
        (lambda: layout.swizzled(60, 2, 2, 3), "multiple of 16"),
        (lambda: layout.padded((2, 3), 1, mode="mean"), "`mode` must be"),
        (lambda: layout.im2col((2, 3), 1), "each of 4 axes"),
        (lambda: layout.divisor((2, 3)), "one whole number"),
        (lambda: layout.linear([1]), "must be an array"),
        (lambda: cubec.view(X, (4, 6)), "takes layouts, not a tuple"),
        (lambda: cubec.view(X, layout.padded((4, 5), 1)), r"made for a source of shape \(4, 5\).*\(4, 6\)"),
        (lambda: k.add.emit("cuda", X, cubec.view(X[0].copy(), layout.broadcast(6, (4, 6)))), "`out` repeats"),
        (lambda: k.add.emit("cuda", X, cubec.view(X.copy(), layout.strided((4, 6), (2, 1)))), "`out` repeats"),
        (lambda: k.add.emit("cuda", X, cubec.view(X.copy(), layout.strided((3, 4), (6, 2)))), "`out` repeats"),
        (lambda: k.add.emit("cuda", cubec.view(X, layout.slice((1, 0), (4, 6))), X), "different layouts"),
        (lambda: k.add.emit("cuda", cubec.view(X, layout.slice(0, (1, 1, 1))), X), "do not chain"),
        (
            lambda: k.add.using(line_size=2).emit("cuda", cubec.view(X, layout.slice(1, (4, 6))), X.copy()),
            "`x` cannot be read in lines of 2: its layout `Slice",
        ),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(cubec.LaunchError, match=cause):
        call()
