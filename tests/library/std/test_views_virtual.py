"""`VirtualTensor`, and the readers and the writer of `std::readers`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec

SOURCE = """
    use std::layout::Strided;
    use std::readers::{MappedTensorReader, Order, Side, TensorReader, TensorWriter, Tiling};

    // A matrix of 3 by 4, with rows 6 apart, that is stored negated.
    struct Negated { data: &mut Array<Line<f32>> }
    impl VirtualTensor<Line<f32>> for Negated {
        fn read(&self, index: usize) -> Line<f32> { -self.data[index] }
        fn write(&mut self, index: usize, value: Line<f32>) { self.data[index] = -value; }
        fn write_lane(&mut self, index: usize, lane: usize, value: f32) { self.data[index][lane] = -value; }
        fn rank(&self) -> usize { 2 }
        fn shape(&self, axis: usize) -> usize { select(axis == 0, 3, 4) }
        fn stride(&self, axis: usize) -> usize { select(axis == 0, 6, 1) }
    }
    struct Counting { data: &mut Array<f32> }
    impl VirtualTensor<f32> for Counting {
        fn read(&self, index: usize) -> f32 { index as f32 }
        fn rank(&self) -> usize { 1 }
        fn shape(&self, axis: usize) -> usize { 4 }
        fn stride(&self, axis: usize) -> usize { 1 }
    }

    #[launch(units = 1)]
    kernel fn methods<V: VirtualTensor<Line<f32>>>(x: &mut V, sizes: &mut Array<u32>, values: &mut Array<f32>) {
        let measured = [
            x.rank(), x.shape(0), x.shape(1), x.stride(0), x.stride(1), x.len() * LINE_SIZE, x.buffer_len() * LINE_SIZE,
            x.coordinate(15, 0), x.coordinate(15, 1), x.slice(12 / LINE_SIZE, 100).elements(),
        ];
        for i in 0..measured.len() { sizes[i] = measured[i] as u32; }
        let down = Strided { shape: 3usize, strides: 6, offset: 1 };
        let read = [
            x.read(6 / LINE_SIZE)[0], x.read(1000)[0], x.read_unchecked(0)[0], x.slice(12 / LINE_SIZE, 100)[0][0],
            x.slice(0, 1).read(1)[0], x.view(down)[2 / LINE_SIZE][0],
        ];
        for i in 0..read.len() { values[i] = read[i]; }
        x.write(1000, Line::splat(5.0));
        for i in 0..2 / LINE_SIZE { x.write(2 / LINE_SIZE + i, Line::splat(50.0)); }
        for i in 0..x.view(down).lines() { x.view(down)[i] = Line::splat(70.0); }
    }

    #[launch(cubes = 1, cube_dim = 32)]
    kernel fn as_map<V: VirtualTensor<f32>>(x: &V, out: &mut Array<f32>) {
        let map = x.as_tensor_map();
        shared tile: [f32; map.box_len()];
        map.load(&mut tile, (1, 0));
        out[UNIT_POS] = tile[UNIT_POS];
    }

    #[launch(units = 1)]
    kernel fn overwrite<V: VirtualTensor<f32>>(x: &mut V) { x.write(0, 1.0); }

    // Stages have 2 by 2 tiles of 4 by 8. Each part of `out` is one stage, in the order of its lines.
    #[launch(units = 1)]
    kernel fn read(x: &Tensor<Line<f32>>, origin: (usize, usize), out: &mut Tensor<Line<f32>>, sizes: &mut Array<u32>,
                   comptime order: Order, comptime side: Side, comptime checks: (bool, bool), comptime turned: bool) {
        const TILING = Tiling { tile: (4, 8), tiles: (2, 2), order, check_rows: checks.0, check_columns: checks.1 };
        let mut reader = comptime if turned {
            TensorReader::<Line<f32>, TILING>::transposed(x, origin, x.stride(0))
        } else {
            TensorReader::<Line<f32>, TILING>::new(x, origin, x.stride(0))
        };
        reader.advance(4, side);
        let (per_tile, runs) = (32 / LINE_SIZE, match order { Order::RowMajor => 4, Order::ColumnMajor => 8 });
        let across = per_tile / runs;
        for i in 0..4 * per_tile {
            let tile = (i / per_tile / 2, i / per_tile % 2);
            let (of_stage, of_tile) = (
                reader.window_in_stage(i / (2 * across)), reader.window_in_tile(tile, i % per_tile / across),
            );
            out[0, i] = reader.load_in_stage(i);
            out[1, i] = of_stage.slice.read(i % (2 * across));
            out[2, i] = reader.load_in_tile(tile, i % per_tile);
            out[3, i] = of_tile.slice.read(i % across);
            comptime if order == Order::RowMajor || turned { out[4, i] = of_stage.slice.as_slice()[i % (2 * across)]; }
            sizes[i / (2 * across)] = of_stage.size as u32;
        }
    }

    #[launch(units = values.lines())]
    kernel fn write(values: &Array<Line<f32>>, origin: (usize, usize), out: &mut Tensor<Line<f16>>,
                    comptime tiling: Tiling) {
        let mut writer = TensorWriter::<Line<f16>, tiling>::new(out, origin, out.stride(0));
        let (tile, number) = (ABSOLUTE_POS / (32 / LINE_SIZE), ABSOLUTE_POS % (32 / LINE_SIZE));
        writer.write_in_tile((tile / 2, tile % 2), number, values[ABSOLUTE_POS]);
    }

    #[launch(units = 4 / LINE_SIZE * 4)]
    kernel fn through<V: VirtualTensor<Line<f32>>>(x: &V, out: &mut V) {
        const TILING = Tiling::new((4, 4), (1, 1), Order::ColumnMajor);
        let line = TensorReader::<Line<f32>, TILING>::new(x, (1, 1), 0).load_in_stage(ABSOLUTE_POS);
        let mut writer = TensorWriter::<Line<f32>, TILING>::new(out, (0, 0), 0);
        writer.write_in_tile((0, 0), ABSOLUTE_POS, line);
    }

    #[launch(cubes = 1, cube_dim = 32)]
    kernel fn mapped(x: &TensorMap<f32>, out: &mut Array<f32>, comptime order: Order, comptime side: Side) {
        shared stage: [f32; 32];
        let mut reader = MappedTensorReader::<f32, order>::new(x, (4, 0), 1);
        reader.advance(4, side);
        reader.load(&mut stage);
        out[UNIT_POS] = stage[UNIT_POS];
    }
"""


@pytest.fixture(scope="module")
def k():
    return cubec.compile(SOURCE)


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="f4").reshape(shape)


@pytest.mark.parametrize(("kind", "width"), [("tensor", 2), ("tensor map", 1), ("tensor map", 2), ("struct", 2)])
@pytest.mark.in_turn
def test_every_method_of_a_virtual_tensor(k, device, kind, width):
    sign = -1 if kind == "struct" else 1
    stored, sizes, values = cubec.device(device).tensor(sign * ramp(3, 6)), np.zeros(10, "u4"), np.ones(6, "f4")
    x = {"tensor": stored[:, :4], "tensor map": cubec.tensor_map(stored[:, :4], (2, 2)), "struct": k.Negated(stored)}
    k.methods.using(line_size=width)(x[kind], sizes, values)
    assert sizes.tolist() == [2, 3, 4, 6, 1, 12, 16, 2, 3, 4]
    assert values.tolist() == [7, 0, 1, 13, 0, 14]
    expected = ramp(3, 6)
    expected[0, 2:4], expected[:, 1] = 50, 70
    assert_array_equal(sign * stored.numpy(), expected)


def test_a_tensor_map_comes_back_from_the_trait(k, device):
    x, out = ramp(4, 8), np.ones(32, "f4")
    k.as_map.using(device=device)(cubec.tensor_map(x, (4, 8)), out)
    assert_array_equal(out, np.pad(x[1:].ravel(), (0, 8)))


def test_what_a_virtual_tensor_lacks_is_named(k):
    with pytest.raises(cubec.CompileError, match="not a tensor map"):
        k.as_map.emit("cuda", ramp(4, 8), ramp(32))
    with pytest.raises(cubec.CompileError, match="has no `write`"):
        k.overwrite.emit("cuda", k.Counting(ramp(4)))
    with pytest.raises(cubec.LaunchError, match="`x` is an array of i32, which does not meet"):
        k.overwrite.emit("cuda", np.zeros(4, "i4"))


def places(shape, strides, origin, checks):
    """For each position of a stage in the second matrix: its offset, and whether the checks accept it."""
    rows, columns = np.indices((8, 16)) + np.reshape(origin, (2, 1, 1))
    accepted = ((rows < shape[0]) | (not checks[0])) & ((columns < shape[1]) | (not checks[1]))
    return np.prod(shape) + rows * strides[0] + columns * strides[1], accepted


def in_order(stage, order, by_tile):
    tiles = stage.reshape(2, 4, 2, 8).transpose(0, 2, 1, 3) if by_tile else stage
    return (tiles if order == "RowMajor" else tiles.swapaxes(-1, -2)).ravel()


@pytest.mark.parametrize(
    ("order", "side", "checks", "turned"),
    [
        ("RowMajor", "Lhs", (True, True), False),
        ("RowMajor", "Rhs", (False, True), False),
        ("ColumnMajor", "Rhs", (True, True), True),
        ("ColumnMajor", "Lhs", (True, False), False),
    ],
)
@pytest.mark.in_turn
def test_the_reader_loads_lines_and_windows(k, device, order, side, checks, turned):
    shape, read = (12, 20), k.read.using(device=device, line_size=4)
    x = ramp(2, *shape[:: -1 if turned else 1])
    for origin in (0, 0), (4, 8), (5, 7), (12, 20):
        out, sizes = np.zeros((5, 128), "f4"), np.zeros(16, "u4")
        read(x, origin, out, sizes, getattr(k.Order, order), getattr(k.Side, side), checks, turned)
        moved = np.add(origin, (0, 4) if side == "Lhs" else (4, 0))
        offsets, accepted = places(shape, (1, 12) if turned else (20, 1), moved, checks)
        stage = np.where(accepted, np.append(x, 0)[np.minimum(offsets, x.size)], 0)
        assert_array_equal(out[:4], [in_order(stage, order, by_tile) for by_tile in (False, False, True, True)])
        held = accepted.sum(axis=int(order == "RowMajor"))
        assert_array_equal(sizes[: len(held)], -(-held // 4))
        if origin == (0, 0) and (order == "RowMajor" or turned):
            assert_array_equal(out[4], out[0])


@pytest.mark.parametrize(("order", "checks"), [("RowMajor", (True, True)), ("ColumnMajor", (False, True))])
def test_the_writer_casts_and_stops_at_checked_edges(k, device, order, checks):
    tiling, stage = k.Tiling((4, 8), (2, 2), getattr(k.Order, order), *checks), ramp(8, 16) / 3
    for origin in (0, 0), (8, 8), (7, 5):
        out, expected = np.zeros((3, 12, 20), "f2"), np.zeros((3, 12, 20), "f2")
        k.write.using(device=device, line_size=4)(in_order(stage, order, True), origin, out, tiling)
        offsets, accepted = places((12, 20), (20, 1), origin, checks)
        expected.ravel()[offsets[accepted]] = stage[accepted]
        assert_array_equal(out, expected)


def test_the_reader_and_the_writer_take_a_users_struct(k, device):
    x, out = ramp(3, 6), np.ones((3, 6), "f4")
    k.through.using(device=device)(k.Negated(x), k.Negated(out))
    assert_array_equal(out, np.pad(np.pad(x[1:, 1:4], (0, 1)), ((0, 0), (0, 2)), constant_values=1))


def test_the_mapped_reader(k, device):
    x, out, mapped = ramp(2, 7, 8), np.ones((4, 8), "f4"), k.mapped.using(device=device)
    mapped(cubec.tensor_map(x, (1, 4, 8)), out, k.Order.RowMajor, k.Side.Lhs)
    assert_array_equal(out, np.pad(x[1, 4:, 4:], ((0, 1), (0, 4))))
    wide = ramp(3, 12)
    mapped(cubec.tensor_map(wide, (4, 8)), out, k.Order.ColumnMajor, k.Side.Rhs)
    assert_array_equal(out, np.pad(wide[:, 8:], ((0, 1), (0, 4))))
