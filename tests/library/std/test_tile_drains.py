"""Sums of wgmma that TMA cannot store leave along their rows, through shared memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import integers
from support.paths import SUPPORT

import cubec
from cubec import tile

PRODUCT = cubec.load(SUPPORT / "tiles.cube").product
A = integers(70, 64).astype("f2")


def operands(device, b, width, bind, stages=2):
    levels = [tile.cubes(m=64, n=width), tile.loop(k=64).in_ring(stages)]
    plan = tile.Launcher(tile.Space(m=len(A), n=len(b), k=64), levels, device, units=128)
    return plan.arg(A).axes("m", "k").build(), plan.arg(b).axes("n", "k").build(), bind(plan).build()


@pytest.mark.parametrize(
    ("columns", "dtype", "width"), [(75, "f2", 64), (76, "f2", 128), (75, "f4", 64), (78, "f4", 40), (88, "f2", 72)]
)
def test_rows_of_any_length_in_tiles_of_any_width(device_as, columns, dtype, width):
    b, out = integers(columns, 64).astype("f2"), np.full((len(A), columns), 99, dtype)
    bound = operands(device_as("sm_90a", "wgmma"), b, width, lambda plan: plan.arg(out).axes("m", "n"))
    source = PRODUCT.emit("cuda:sm_90a", *bound)
    assert "boxes[" in source and "bulk.commit_group" not in source
    PRODUCT(*bound)
    assert_array_equal(out, A.astype("f4") @ b.T.astype("f4"))


def test_an_output_in_small_stored_tiles_is_written_16_bytes_at_a_time(device_as):
    b, out = integers(128, 64).astype("f2"), np.full((7, 8, 10, 16), 99, "f2")
    bound = operands(device_as("sm_90a", "wgmma"), b, 128, lambda plan: plan.arg(out).axes("m", "n").tiled())
    source = PRODUCT.emit("cuda:sm_90a", *bound)
    assert "stmatrix" in source and "uint4* out," in source and "bulk.commit_group" not in source
    PRODUCT(*bound)
    assert_array_equal(out.swapaxes(1, 2).reshape(70, 128), A.astype("f4") @ b.T.astype("f4"))


def test_a_ring_that_fills_shared_memory_leaves_each_unit_to_store_its_own():
    b, out = integers(75, 64).astype("f2"), np.zeros((len(A), 75), "f2")
    bound = operands(cubec.device("interp", arch="sm_90a"), b, 192, lambda plan: plan.arg(out).axes("m", "n"), stages=7)
    assert "boxes" not in PRODUCT.emit("cuda:sm_90a", *bound)
    PRODUCT(*bound)
    assert_array_equal(out, A.astype("f4") @ b.T.astype("f4"))
