"""Tensor maps against NumPy. On Hopper they run on TMA wherever they can."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec

SOURCE = """
    use std::coordinates::{Coordinates, unflattened};

    fn origin_of<C: Coordinates>(origins: &Tensor<i32>, row: usize, model: C) -> C {
        let mut origin = model;
        comptime for d in 0..C::RANK { origin = origin.with_axis(d, origins[row, d]); }
        origin
    }

    // One cube loads every box in turn into the same tile.
    #[launch(cubes = 1, cube_dim = 64)]
    kernel fn load<T: Scalar, C>(map: &TensorMap<T>, origins: &Tensor<i32>, model: C, out: &mut Tensor<T>) {
        shared tile: [T; map.box_len()];
        for row in 0..origins.shape(0) {
            map.load(&mut tile, origin_of(origins, row, model));
            for i in (UNIT_POS..map.box_len()).step_by(CUBE_DIM) {
                out[0, row, i] = map.tile(&tile)[unflattened(i, map.box_shape())];
                out[1, row, i] = tile[i];
            }
        }
    }

    #[launch(cubes = origins.shape(0), cube_dim = 64)]
    kernel fn store<T: Scalar, C>(map: &mut TensorMap<T>, origins: &Tensor<i32>, model: C, boxes: &Tensor<T>) {
        shared tile: [T; map.box_len()];
        for i in (UNIT_POS..map.box_len()).step_by(CUBE_DIM) {
            map.tile_mut(&mut tile)[unflattened(i, map.box_shape())] = boxes[CUBE_POS, i];
        }
        map.store(&tile, origin_of(origins, CUBE_POS, model));
    }

    #[launch(cubes = (div_ceil(out.elements(), 32), div_ceil(out.shape(0), 8)), cube_dim = 32)]
    kernel fn copy(x: &View<f32, (usize, usize)>, out: &mut View<f32, (usize, usize)>) {
        shared tile: [f32; x.box_len()];
        let origin = (CUBE_POS_Y * 8, CUBE_POS_X * 32);
        x.load_box(&mut tile, origin);
        out.store_box(&tile, origin);
    }

    #[launch(over = out.shape())]
    kernel fn read(x: &View<f32, (usize, usize)>, out: &mut View<f32, (usize, usize)>) { out[POS] = x[POS]; }

    #[launch(cubes = 1, cube_dim = 32)]
    kernel fn odd_tiles(map: &TensorMap<f32>, out: &mut Array<f32>) {
        shared tile: [f32; 512];
        for i in (UNIT_POS..512).step_by(CUBE_DIM) { tile[i] = -1.0; }
        map.load(&mut tile[1..257], (0, 0));
        map.load(&mut tile[384..400], (0, 0));
        for i in (UNIT_POS..512).step_by(CUBE_DIM) { out[i] = tile[i]; }
    }
"""
CASES = {
    "rank 1": ("i4", (200,), (64,), None),
    "bytes, swizzle 32": ("u1", (13, 48), (9, 32), 32),
    "halves, swizzle 128": ("f2", (11, 72), (9, 64), 128),
    "swizzle 64": ("f4", (9, 24), (5, 16), 64),
    "rank 3": ("u8", (3, 7, 10), (2, 4, 4), None),
    "rank 4": ("i2", (3, 2, 2, 24), (2, 1, 3, 16), 32),
    "rank 5": ("f4", (2, 3, 1, 2, 4), (1, 2, 2, 2, 8), None),
    "odd strides and box": ("f4", (7, 9), (3, 5), None),
}
DESCRIBED = list(CASES)[:-1]


@pytest.fixture(scope="module")
def k():
    return cubec.compile(SOURCE)


@pytest.fixture
def device(device):
    """The interpreter plays Hopper, and so checks the path through TMA."""
    return cubec.device("interp", arch="sm_90a") if device == "interp" else device


def numbered(shape, dtype):
    """With no zeros."""
    return (np.arange(np.prod(shape)) % (251 if dtype == "u1" else 2039) + 1).astype(dtype).reshape(shape)


def tiling(shape, box, shift):
    """The origins of boxes that cover the shape without overlap from `-shift`, and of two that miss it."""
    axes = [range(-start, extent, size) for extent, size, start in zip(shape, box, shift, strict=True)]
    covering = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
    return np.array([*covering, np.negative(box), np.multiply(shape, box)], "i4")


def window(origin, box):
    return np.ix_(*(np.arange(size) + start for start, size in zip(origin.tolist(), box, strict=True)))


def boxes_of(x, origins, box):
    def one(origin):
        inside, index = True, []
        for axis, extent in zip(window(origin, box), x.shape, strict=True):
            inside = inside & (axis >= 0) & (axis < extent)
            index.append(axis.clip(0, extent - 1))
        return np.where(inside, x[tuple(index)], 0).ravel()

    return np.stack([one(origin) for origin in origins])


def edges(shape, box, size):
    """Origins past each edge of each axis, on and off the 16-byte grid, and at the ends of an i32."""
    grain, origins = 16 // size, [[0] * len(shape)]
    for axis, (extent, length) in enumerate(zip(shape, box, strict=True)):
        starts = -1, extent - 1, -length, -grain, 1, grain, extent - grain, extent, 2**31 - 512, -(2**31)
        for start in starts if axis in (0, len(shape) - 1) else starts[:2]:
            origins.append([start if d == axis else 0 for d in range(len(shape))])
    return np.array([*origins, [-1] * len(shape), [extent - 1 for extent in shape]], "i4")


def check_loads(k, device, tensor, x, box, swizzle):
    origins = edges(x.shape, box, x.itemsize)
    out = np.ones((2, len(origins), np.prod(box)), x.dtype)
    k.load.using(device=device)(cubec.tensor_map(tensor, box, swizzle), origins, model(box), out)
    expected = boxes_of(x, origins, box)
    assert_array_equal(out[0], expected)
    # A swizzle exchanges 16-byte pieces, by the number of the 128-byte row that they lie in.
    address = np.arange(np.prod(box)) * x.itemsize
    moved = address ^ (address // 128 % ((swizzle or 16) // 16) * 16)
    assert_array_equal(out[1][:, moved // x.itemsize], expected)


def check_stores(k, device, dtype, shape, box, swizzle, padding):
    """The tensor is the middle of a larger one, whose other bytes must stay."""
    inner = (*(slice(1, -1) for _ in shape[:-1]), slice(padding, padding + shape[-1]))
    outer = *(extent + 2 for extent in shape[:-1]), (shape[-1] // padding + 3) * padding
    x = numbered(shape, dtype)
    for shift in [0] * len(shape), [*(size // 2 for size in box[:-1]), 1]:
        whole, expected = cubec.device(device).tensor(np.full(outer, 253, dtype)), np.full(outer, 253, dtype)
        origins = tiling(shape, box, shift)
        boxes = boxes_of(x, origins, box)
        k.store(cubec.tensor_map(whole[inner], box, swizzle), origins, model(box), np.where(boxes, boxes, 252))
        expected[inner] = x
        assert_array_equal(whole.numpy(), expected)


def model(box):
    return (0,) * len(box) if box[1:] else 0


@pytest.mark.parametrize("case", CASES)
@pytest.mark.in_turn
def test_boxes_are_loaded_and_stored_past_every_edge(k, device, case):
    dtype, shape, box, swizzle = CASES[case]
    if dtype == "u8" and "i64" not in cubec.device(device).features:
        pytest.skip("the device has no 64-bit integers")
    x = numbered(shape, dtype)
    check_loads(k, device, x, x, box, swizzle)
    check_stores(k, device, dtype, shape, box, swizzle, 16 // x.itemsize)


def test_any_address_and_strides_work(k, device):
    x = numbered((12, 48), "f4")
    tensor = cubec.device(device).tensor(x)
    for part in np.s_[:, 1:], np.s_[:, ::2], np.s_[::3, 4:], np.s_[:, :13], np.s_[:1], np.s_[:, :1]:
        check_loads(k, device, tensor[part], x[part], (5, 16), 64)
    check_loads(k, device, tensor.T, x.T, (5, 16), 64)
    # TMA could load these rows, but its stores would spill past their ends.
    check_stores(k, device, "f4", (9, 13), (5, 16), 64, 4)
    check_stores(k, device, "f4", (9, 24), (5, 16), 64, 3)


def test_an_empty_tensor_loads_zeros(k, device):
    out = np.ones((2, 1, 80), "f4")
    empty = cubec.tensor_map(np.ones((0, 16), "f4"), (5, 16), 64)
    k.load.using(device=device)(empty, np.zeros((1, 2), "i4"), (0, 0), out)
    assert not out.any()


def test_a_tile_may_be_misaligned_or_too_short(k, device):
    x, out = numbered((8, 32), "f4"), np.zeros(512, "f4")
    k.odd_tiles.using(device=device)(cubec.tensor_map(x, (8, 32)), out)
    expected = np.full(512, -1, "f4")
    expected[1:257], expected[384:400] = x.ravel(), x[0, :16]
    assert_array_equal(out, expected)


def test_a_map_behind_a_view(k, device):
    x, out = numbered((30, 72), "f4"), np.zeros((19, 40), "f4")
    shifted = cubec.view(cubec.tensor_map(x, (8, 32), 128), cubec.layout.slice((15, 36), out.shape))
    expected = np.pad(x[15:, 36:], ((0, 4), (0, 4)))
    k.copy.using(device=device)(shifted, cubec.tensor_map(out, (8, 32), 128))
    assert_array_equal(out, expected)
    out[:] = -1
    k.read.using(device=device)(shifted, cubec.tensor_map(out, (8, 32)))
    assert_array_equal(out, expected)


@pytest.mark.parametrize("case", CASES)
def test_hopper_uses_tma_where_it_can_describe_the_tensor(k, case):
    dtype, shape, box, swizzle = CASES[case]
    arguments = cubec.tensor_map(np.zeros(shape, dtype), box, swizzle), np.zeros((1, len(box)), "i4"), model(box)
    sources = [
        k.load.emit("cuda:sm_90a", *arguments, np.zeros((2, 1, 1), dtype)),
        k.store.emit("cuda:sm_90a", *arguments, np.zeros((1, 1), dtype)),
    ]
    assert [f"cp.async.bulk.tensor.{len(box)}d" in source for source in sources] == [case in DESCRIBED] * 2
    nvrtc = pytest.importorskip("cubec.runtime.devices.nvrtc", reason="missing driver: NVRTC")
    for source in sources:
        assert nvrtc.compile_source(source, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("shape", "box", "swizzle", "cause"),
    [
        ((2,) * 6, (1,) * 6, None, "rank 1 to 5, not 6"),
        ((4, 4), (4,), None, "1 extent, and the tensor has rank 2"),
        ((4, 4), (4, 257), None, "from 1 to 256"),
        ((4, 4), (0, 4), None, "from 1 to 256"),
        ((4, 4), (4, 4.0), None, "`box` must be a whole number"),
        ((4, 4), (4, 4), 16, "32, 64 or 128 bytes"),
        ((4, 4), (4, 4), 128, "rows have that many, not 16"),
    ],
)
def test_a_box_past_the_limits_is_refused(shape, box, swizzle, cause):
    with pytest.raises(cubec.LaunchError, match=cause):
        cubec.tensor_map(np.zeros(shape, "f4"), box, swizzle)


def test_a_box_past_shared_memory_is_refused(k):
    x = cubec.tensor_map(np.zeros((4, 4), "f4"), (256, 256))
    with pytest.raises(cubec.UnsupportedError, match="shared memory"):
        k.load.emit("cuda:sm_90a", x, np.zeros((1, 2), "i4"), (0, 0), np.zeros((2, 1, 1), "f4"))


def test_a_bare_array_is_no_tensor_map(k):
    with pytest.raises(cubec.LaunchError, match=r"`map`.*cubec\.tensor_map"):
        k.odd_tiles.emit("cuda", np.zeros((8, 32), "f4"), np.zeros(512, "f4"))
