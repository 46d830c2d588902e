"""Atomics of 64 bits."""

import numpy as np
import pytest

import cubec

UNITS = 64
# Each update has a cell of its own, in a buffer and in shared memory, and all the units meet there.
UPDATES = """
    fn update<T: Numeric>(cells: &mut [Atomic<T>], x: T, old: &mut Tensor<T>, row: usize) {
        cells[0].fetch_add(x);
        cells[1].fetch_sub(x);
        cells[2].fetch_min(x);
        cells[3].fetch_max(x);
        old[row, UNIT_POS] = cells[4].swap(x);
        let mut seen = cells[5].load();
        loop {
            let found = cells[5].compare_exchange(seen, seen + x);
            if found == seen { break; }
            seen = found;
        }
        comptime if !same_type::<T, f64>() {
            cells[6].fetch_and(x | 0x7FFF00000000FF00);
            cells[7].fetch_or(x & 0x0000FF00000000F0);
            cells[8].fetch_xor(x);
        }
    }

    #[launch(cubes = 1, cube_dim = 64)]
    kernel fn k<T: Numeric>(x: &Array<T>, cells: &mut Array<Atomic<T>>, copies: &mut Array<T>, old: &mut Tensor<T>) {
        shared near: [Atomic<T>; 9];
        if UNIT_POS < 9 { near[UNIT_POS].store(copies[UNIT_POS]); }
        sync_cube();
        update(cells, x[UNIT_POS], old, 0);
        update(&mut near, x[UNIT_POS], old, 1);
        sync_cube();
        if UNIT_POS < 9 { copies[UNIT_POS] = near[UNIT_POS].load(); }
    }
"""
COUNT = "#[launch(units = 9)] kernel fn k(x: &mut Array<Atomic<u64>>, y: &mut Array<u32>) { y[ABSOLUTE_POS] = 1; x[0].fetch_add(1); }"  # noqa: E501


def test_wide_atomics(named_device):
    for device in "interp", named_device("opencl"):
        count, total = np.zeros(1, "u8"), np.zeros(1, "f8")
        source = """
            #[launch(units = 1000)] kernel fn k(count: &mut Array<Atomic<u64>>, total: &mut Array<Atomic<f64>>) {
                count[0].fetch_add(1 << 33); total[0].fetch_add(1073741824.5); }"""
        cubec.compile(source, device=device).k(count, total)
        assert count[0] == 1000 << 33 and total[0] == 1073741824500


@pytest.mark.parametrize("dtype", ["i8", "u8", "f8"])
def test_every_method_in_a_buffer_and_in_shared_memory(build, gpu, dtype):
    x = np.random.default_rng(1).integers(-(2**63), 2**63, UNITS)
    # The floats' sums are exact in any order.
    x = (x >> 20) / 4 if dtype == "f8" else x.astype(dtype)
    start = np.full(9, 2**44 + 0x5A5A5A5A5A, dtype)
    cells, copies, old = start.copy(), start.copy(), np.zeros((2, UNITS), dtype)
    if not gpu.features >= {"atomic64", "f64" if dtype == "f8" else "i64"}:
        with pytest.raises(cubec.UnsupportedError, match="64"):
            build(UPDATES).k(x, cells, copies, old)
        return
    build(UPDATES).k(x, cells, copies, old)
    steps = [(np.add, x), (np.subtract, x), (np.minimum, x), (np.maximum, x), None, (np.add, x)]
    if dtype != "f8":
        steps += [(np.bitwise_and, x | 0x7FFF00000000FF00), (np.bitwise_or, x & 0xFF00000000F0), (np.bitwise_xor, x)]
    for result, swapped in zip((cells, copies), old, strict=True):
        for at, step in enumerate(steps):
            assert step is None or result[at] == step[0].reduce(step[1], initial=start[at]), at
        assert sorted([*swapped, result[4]]) == sorted([*x, start[4]])


def test_a_block_adds_to_them(build, gpu):
    if "atomic64" not in gpu.features:
        pytest.skip("the device has no 64-bit atomics")
    x, sums = np.arange(96).reshape(12, 8) * -(2**35 + 1), np.zeros(8, "i8")
    build("""#[launch(over = x.shape(), block = (4, 8))] kernel fn k(x: &Tensor<i64>, sums: &mut Array<Atomic<i64>>) {
        sums.add(x.load::<4, 8>(POS).column_sum(), 0); }""").k(x, sums)
    assert (sums == x.sum(0)).all()


def test_a_browser_has_none():
    with pytest.raises(cubec.UnsupportedError, match="has no `Atomic<u64>`"):
        cubec.compile(COUNT).k.emit("wgsl", np.zeros(1, "u8"), np.zeros(9, "u4"))


def test_beside_narrower_values_in_one_tensor(build, gpu):
    whole = gpu.zeros(6, "u64") if "atomic64" in gpu.features else pytest.skip("the device has no 64-bit atomics")
    if gpu.api == "wgpu":
        with pytest.raises(cubec.UnsupportedError, match="a tensor of their own"):
            build(COUNT).k(whole[:1], whole[1:].view("u32"))
    else:
        build(COUNT).k(whole[:1], whole[1:].view("u32"))
        assert whole.numpy().tolist() == [9, *[2**32 + 1] * 4, 1]
