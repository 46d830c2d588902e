"""One block kernel is a matmul, an einsum or a convolution, by how its operands are bound."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import integers
from support.paths import EXAMPLES

import cubec
from cubec import tile

contract = cubec.load(EXAMPLES / "contract/contract.cube").contract
SIZES = {"m": 64, "n": 64}
P, Q = tile.axis("p"), tile.axis("q")


def halves(*shape):
    return integers(*shape).astype("f2")


def matmul(device):
    a, b, out = halves(2, 70, 96), halves(40, 96), np.zeros((2, 70, 40), "f2")
    plan = tile.Launcher(tile.Space(b=2, m=70, n=40, k=96).dynamic(), device=device)
    given = (a, "mk"), (b.T, "kn"), (out, "mn")
    return [plan.arg(each).axes(*axes).batches("b").in_stride_order().build() for each, axes in given], out, a @ b.T


def einsum(device):
    a, b, out = halves(2, 70, 3, 64), halves(2, 40, 3, 64), np.zeros((2, 3, 70, 40), "f2")
    plan = tile.Launcher(tile.Space(b=2, h=3, q=70, k=40, d=64).merged(heads=["b", "h"]), device=device)
    given = (a, "bqhd"), (b.transpose(0, 2, 3, 1), "bhdk"), (out, "bhqk")
    bound = [plan.arg(each).axes(*axes).in_stride_order().build() for each, axes in given]
    return bound, out, np.einsum("bqhd,bkhd->bhqk", a, b)


def convolution(device, channels=64, dynamic=()):
    x, w, out = halves(2, 9, 11, channels), halves(3, 3, channels, 24), np.zeros((2, 5, 6, 24), "f2")
    space = tile.Space(b=1, n=2, p=5, q=6, o=24, r=3, s=3, c=channels).merged(m=[*"npq"], k=[*"rsc"])
    plan = tile.Launcher(space.dynamic(*dynamic) if dynamic else space, device=device)
    bound = [
        plan.arg(x[None]).gathered("b", "n", 2 * P + "r" - 1, 2 * Q + "s" - 1, "c").build(),
        plan.arg(w).axes(*"rsco").batches("b").build(),
        plan.arg(out).axes(*"npqo").batches("b").build(),
    ]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return bound, out, np.einsum("npqcrs,rsco->npqo", windows[:, ::2, ::2].astype("f4"), w)


def odd_convolution(device):
    return convolution(device, 5, dynamic="npc")


def tiled_matmul(device):
    a, b, out = halves(128, 128), halves(128, 64), np.zeros((128, 64), "f2")
    plan = tile.Launcher(tile.Space(b=1, m=128, n=64, k=128), device=device)
    tiles = np.ascontiguousarray(a.reshape(1, 2, 64, 1, 2, 64).transpose(0, 3, 1, 4, 2, 5))
    started = plan.arg(tiles).axes(*"mk").tiled(*"mkmk"), plan.arg(b).axes(*"kn"), plan.arg(out).axes(*"mn")
    return [each.batches("b").build() for each in started], out, a @ b


@pytest.mark.parametrize("bind", [matmul, einsum, convolution, odd_convolution, tiled_matmul])
@pytest.mark.in_turn
def test_the_binding_decides_what_is_computed(gpu, bind):
    bound, out, expected = bind(gpu)
    contract(*bound, **SIZES)
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "bind, left, right",
    [(matmul, "TMA", "TMA"), (einsum, "TMA", "TMA"), (tiled_matmul, "TMA", "TMA"), (convolution, "cp.async", "TMA")],
)
def test_an_operand_over_plain_memory_is_copied_as_a_tensor_is(bind, left, right):
    text = contract.explain("cuda:sm_90a", *bind(cubec.device("interp", arch="sm_90a"))[0], **SIZES)
    fillings = [line for line in text.splitlines() if line.split()[:1] in (["left,"], ["right,"])]
    assert "by wgmma" in text and left in fillings[0] and right in fillings[1], text
