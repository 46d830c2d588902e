"""`std::mma` and the parts of `std::matmul`, as a user's kernel takes them. Inputs are small integers."""

import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import compiler
from support.paths import SUPPORT

import cubec

FRAGMENTS = """
    use std::mma::{Accumulator, Best, Lhs, Multiplied, Rhs};

    #[launch(
        cubes = (div_ceil(c.shape(1), Best::<T>::N), div_ceil(c.shape(0), Best::<T>::M)), cube_dim = Best::<T>::UNITS,
    )]
    kernel fn main<T: Multiplied, S>(a: &Tensor<T>, b: &Tensor<T>, c: &mut Tensor<S>) {
        type I = Best<T>;
        let (top, left) = (CUBE_POS_Y * I::M, CUBE_POS_X * I::N);
        let mut sums = Accumulator::<I>::load(c, (top, left));
        for k in (0..a.shape(1)).step_by(I::K) {
            let mut lhs = Lhs::<I>::load(a, (top, k));
            comptime for at in 0..I::INPUT_COUNT {
                if k + Lhs::<I>::position(at).1 == 3 { lhs.set(at, lhs.get(at) * 2 as I::Input); }
            }
            sums.multiply_add(&lhs, &Rhs::<I>::load(b, (k, left)));
        }
        comptime for at in 0..I::SUM_COUNT {
            let (row, column) = Accumulator::<I>::position(at);
            sums.set(at, sums.get(at) + (100 * (top + row) + left + column) as I::Sum);
        }
        sums.store(c, (top, left));
    }
"""
TYPES = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "f32": "f4", "i8": "i1", "e4m3": ml_dtypes.float8_e4m3fn}


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype("f4")


def operands(name):
    a, b, c = integers(21, 37), integers(37, 19), integers(21, 19)
    return a.astype(TYPES[name]), b.astype(TYPES[name]), c.astype("i4" if name == "i8" else "f4")


def check(kernel, name):
    a, b, c = operands(name)
    expected = c + (a.astype("f4") * np.where(np.arange(37) == 3, 2, 1)) @ b.astype("f4")
    kernel(a, b, c)
    assert_array_equal(c, expected + np.arange(21)[:, None] * 100 + np.arange(19))


@pytest.mark.parametrize("name", ["bf16", "i8", "e4m3"])
@pytest.mark.in_turn
def test_fragments_on_each_device(build, name):
    check(build(FRAGMENTS).main, name)


@pytest.mark.parametrize("arch", ["sm_80", "gfx942", "gfx1100"])
@pytest.mark.parametrize("name", ["f16", "i8", "f32"])
def test_fragments_as_each_architecture(arch, name):
    check(cubec.compile(FRAGMENTS, device=cubec.device("interp", arch=arch)).main, name)


@pytest.mark.parametrize(
    "arch, name, instruction",
    [
        ("gfx942", "f16", "v_mfma_f32_16x16x16_f16"),
        ("gfx942", "bf16", "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", "f32", "v_mfma_f32_16x16x4_f32"),
        ("gfx942", "i8", "v_mfma_i32_16x16x32_i8"),
        ("gfx90a", "i8", "v_mfma_i32_16x16x16i8"),
        ("gfx1100", "f16", "v_wmma_f32_16x16x16_f16"),
        ("gfx1100", "bf16", "v_wmma_f32_16x16x16_bf16"),
        ("gfx1100", "i8", "v_wmma_i32_16x16x16_iu8"),
    ],
)
def test_amd_s_instructions_are_in_the_code_object(arch, name, instruction):
    source = cubec.compile(FRAGMENTS).main.emit(f"hip:{arch}", *operands(name))
    code = compiler("hiprtc").compile_source(source, arch)
    if "ROCM_PATH" not in os.environ:
        pytest.skip("missing driver: ROCM_PATH names no comgr")
    command = [sys.executable, SUPPORT / "amd_disassembly.py", arch]
    listing = subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()
    assert set(re.findall(r"v_(?:mfma|wmma)\w+", listing)) == {instruction}


PARTS = """
    use std::matmul::epilogue::Unchanged;
    use std::matmul::operands::matrices;
    use std::matmul::problem::{Problem, TileOrder};
    use std::matmul::staged::{self, Tiling};
    use std::readers::{self, Order, Side, TensorReader, TensorWriter};

    const TILING = Tiling { rows: 32, columns: 32, depth: 8, teams: (4, 4), stages: 2, asynchronous: (false, false) };
    const ROWS = readers::Tiling::new((1, 1), (1, 1), Order::RowMajor);
    const COLUMNS = readers::Tiling::new((1, 1), (1, 1), Order::ColumnMajor);
    type I = std::mma::registers::Registers<f32>;

    struct Backwards;
    impl TileOrder for Backwards {
        fn place(number: usize, rows: usize, columns: usize) -> (usize, usize) {
            (rows - 1 - number % rows, number / rows)
        }
    }

    #[launch(cubes = problem.jobs(32, 32), cube_dim = 16)]
    kernel fn with_readers(a: &Tensor<f32>, b: &Tensor<f32>, c: &mut Tensor<f32>, problem: Problem) {
        let lhs = TensorReader::<f32, ROWS>::new(a, (0, 0), 0).batched(a.stride(0), Side::Lhs);
        let rhs = TensorReader::<f32, COLUMNS>::new(b, (0, 0), 0).batched(b.stride(0), Side::Rhs);
        let batch_stride = c.stride(0);
        let mut writer = TensorWriter::<f32, ROWS>::new(c, (0, 0), 0);
        let mut out = writer.batched(batch_stride);
        staged::multiply::<I, Backwards, _, _, _, _>(&lhs, &rhs, &mut out, &Unchanged, problem, TILING);
    }

    struct Sum { x: &Tensor<f32>, y: &Tensor<f32> }
    impl VirtualTensor<f32> for Sum {
        fn read(&self, index: usize) -> f32 { self.x.buffer()[index] + self.y.buffer()[index] }
        fn rank(&self) -> usize { 2 }
        fn shape(&self, axis: usize) -> usize { self.x.shape(axis) }
        fn stride(&self, axis: usize) -> usize { self.x.stride(axis) }
    }

    #[launch(cubes = problem.jobs(32, 32), cube_dim = 16)]
    kernel fn of_a_sum<C>(x: &Tensor<f32>, y: &Tensor<f32>, b: &View<f32, C>, c: &mut View<f32, C>, problem: Problem) {
        let lhs = TensorReader::<f32, ROWS>::new(&Sum { x, y }, (0, 0), 0).batched(0, Side::Lhs);
        staged::multiply::<I, Backwards, _, _, _, _>(&lhs, &matrices(b, false), c, &Unchanged, problem, TILING);
    }
"""


def test_readers_a_virtual_tensor_and_a_user_s_order_are_parts_of_the_matmul(build):
    k, a, b, c = build(PARTS), integers(2, 37, 21), integers(2, 21, 35), np.zeros((2, 37, 35), "f4")
    k.with_readers(a, b, c, k.Problem(outer=1, inner=2, m=37, n=35, k=21, splits=1))
    assert_array_equal(c, a @ b)
    k.of_a_sum(a[0], a[1], b[0], c[0], k.Problem(outer=1, inner=1, m=37, n=35, k=21, splits=1))
    assert_array_equal(c[0], (a[0] + a[1]) @ b[0])
