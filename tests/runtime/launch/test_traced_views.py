"""Warm launches with views must refuse and specialise exactly as first launches do. See test_tracer.py."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.replays import REPLAYING, python_calls, refused, warm

import cubec
from cubec import layout

pytestmark = pytest.mark.parametrize("device", REPLAYING, indirect=True)

SOURCE = """
    #[launch(over = out.shape_in_lines())]
    kernel fn copy(x: &View<Line<f32>, (usize, usize)>, out: &mut View<Line<f32>, (usize, usize)>) {
        out[POS] = x.read(POS) + 0.5;
    }
    struct Pair { first: &View<f32, usize>, by: f32, second: &Array<f32> }
    #[launch(units = out.len())]
    kernel fn mix(out: &mut Array<f32>, scale: f32, pair: Pair) {
        out[ABSOLUTE_POS] = (pair.first[ABSOLUTE_POS] * pair.by - pair.second[ABSOLUTE_POS]) * scale;
    }
    #[launch(cubes = 1, cube_dim = 32)]
    kernel fn boxed(x: &TensorMap<f32>, out: &mut TensorMap<f32>) {
        shared tile: [f32; x.box_len()];
        x.load(&mut tile, (0, 0));
        out.store(&tile, (0, 0));
    }
"""
HOST = np.arange(256, dtype="f4").reshape(16, 16)


@pytest.fixture(scope="module")
def k():
    return cubec.compile(SOURCE)


def test_a_warm_launch_takes_new_views_of_new_tensors(k, gpu):
    for factor in 1, 2, 3:
        x, out = cubec.view(gpu.tensor(HOST * factor), layout.slice(4, (8, 8))), gpu.zeros((8, 8), "f32")
        k.copy(x, out)
        assert_array_equal(out.numpy(), HOST[4:12, 4:12] * factor + 0.5)
    assert python_calls(k.copy, x, out) <= 15


def test_layouts_with_other_counts_of_fields_stay_warm(k, gpu):
    x, out = gpu.tensor(HOST[:6, :6]), gpu.zeros((8, 8), "f32")
    for mode, theirs in ("zero", "constant"), ("wrap", "wrap"):
        warm(k.copy, view := cubec.view(x, layout.padded((6, 6), 1, mode=mode)), out)
        assert_array_equal(out.numpy(), np.pad(HOST[:6, :6], 1, theirs) + 0.5)
        assert python_calls(k.copy, view, out) <= 15


def test_other_fields_layouts_and_alignments(k, gpu):
    x, out = gpu.tensor(HOST), gpu.zeros((8, 8), "f32")
    cases = [
        (cubec.view(x, layout.slice((0, 4), (8, 8))), HOST[:8, 4:12]),
        (cubec.view(x, layout.slice((1, 4), (8, 8))), HOST[1:9, 4:12]),
        (cubec.view(x, layout.slice((0, 3), (8, 8))), HOST[:8, 3:11]),
        (cubec.view(x[:, 1:13], layout.slice((0, 4), (8, 8))), HOST[:8, 5:13]),
        (cubec.view(x[:, 4:], layout.slice((0, 4), (8, 8))), HOST[:8, 8:]),
        (cubec.view(x, layout.permuted((16, 16), (0, 1))), HOST[:8, :8]),
        (cubec.view(x, layout.permuted((16, 16), (1, 0))), HOST[:8, :8].T),
        (x, HOST[:8, :8]),
    ]
    for view, expected in cases * 2:
        warm(k.copy, view, out)
        assert_array_equal(out.numpy(), expected + 0.5)
    refused("must hold f32", k.copy, cubec.view(gpu.zeros((16, 16), "i32"), layout.slice((0, 4), (8, 8))), out)


def test_other_schemes_and_a_host_array_among_them(k, gpu):
    words, out = gpu.tensor(np.full((2, 2), 0x01010101, "u4")), gpu.zeros((2, 8), "f32")
    scales = np.array([2], "f4")
    for format_, pattern in [("q8", [1]), ("q4", [1, 0])] * 2:
        for scale in gpu.tensor(scales), gpu.tensor(scales * 2), scales * 3:
            q = cubec.quantized(words, scale, cubec.QuantScheme(format_))
            warm(k.copy, q, out)
            assert_array_equal(out.numpy(), np.resize(pattern, (2, 8)) * np.asarray(scale) + 0.5)
    refused("quantized", k.copy, out, q)


def test_views_that_come_to_overlap(k, gpu):
    x, other = gpu.tensor(HOST), gpu.zeros((16, 16), "f32")
    top, lower = layout.slice(0, (8, 16)), layout.slice((1, 0), (8, 16))
    for first in top, lower:
        warm(k.copy, cubec.view(x, first), cubec.view(other, top))
    warm(k.copy, cubec.view(x, top), cubec.view(x, top))
    refused("different layouts", k.copy, cubec.view(x, lower), cubec.view(x, top))
    warm(k.copy, cubec.view(x[:12], top), cubec.view(other[4:], top))
    refused("overlaps", k.copy, cubec.view(x[:12], top), cubec.view(x[4:], top))
    assert_array_equal(x.numpy(), HOST + (np.arange(16) < 8)[:, None] * 1.5)


def test_arrays_in_a_struct_keep_their_order(k, gpu):
    a, b, out = gpu.tensor(HOST[1]), gpu.tensor(HOST[2]), gpu.zeros(16, "f32")
    for first, by, second, scale in [(a, 2.0, b, 1.0), (b, 2.0, a, 3.0), (a, 4.0, a, 1.0), (a, 2.0, b, 5.0)] * 2:
        pair = k.Pair(cubec.view(first, layout.plain(16)), by, second)
        warm(k.mix, pair=pair, scale=scale, out=out)
        assert_array_equal(out.numpy(), (first.numpy() * by - second.numpy()) * scale)


def test_tensor_maps_at_other_addresses_and_with_other_boxes(k, gpu):
    for factor, start, rows in [(1, 0, 4), (2, 0, 4), (3, 4, 4), (4, 1, 4), (5, 0, 2)] * 2:
        x, out, expected = gpu.tensor(HOST * factor), gpu.zeros((8, 8), "f32"), np.zeros((8, 8), "f4")
        warm(k.boxed, cubec.tensor_map(x[:, start : start + 8], (rows, 8)), cubec.tensor_map(out, (rows, 8)))
        expected[:rows] = HOST[:rows, start : start + 8] * factor
        assert_array_equal(out.numpy(), expected)
