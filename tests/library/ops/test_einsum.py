"""`ops.einsum` against NumPy, on small whole numbers, so that results must be equal."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import integers
from support.devices import GPUS

import cubec
from cubec import ops
from cubec.library.ops.matmul import contraction_calls


def check(equation, a, b, device):
    result = ops.einsum(equation, a, b, device=device)
    assert_array_equal(result, np.einsum(equation, a.astype("f8"), b.astype("f8")), equation)
    return result


@pytest.mark.parametrize(
    "equation, a, b",
    [
        ("bhqd,bhkd->bhqk", (2, 3, 9, 16), (2, 3, 11, 16)),
        ("abk,kcb->ca", (7, 5, 6), (6, 9, 5)),
        ("i,j->ij", (5,), (3,)),
    ],
)
@pytest.mark.in_turn
def test_einsum(device, equation, a, b):
    check(equation, integers(*a), integers(*b), device)


@pytest.mark.parametrize(
    "equation, a, b",
    [
        ("ij,jk", (3, 5), (5, 7)),
        ("Bj , jA", (3, 5), (5, 7)),
        ("...ij,...jk->...ik", (3, 1, 3, 5), (2, 5, 7)),
        ("iij,jkk->ik", (3, 3, 5), (5, 7, 7)),
        ("ij,jk->ik", (3, 1), (5, 7)),
        ("ijl,jk->ik", (3, 5, 9), (5, 7)),
        ("ij,jk->ik", (3, 0), (0, 7)),
        ("ij,jk->ik", (0, 5), (5, 7)),
        ("ijb,jkb->ikb", (3, 5, 3), (5, 7, 3)),
        ("ij,ji->ij", (3, 5), (5, 3)),
        ("ij,ij->i", (3, 201), (3, 201)),
        ("i,i", (20_001,), (20_001,)),
        (",->", (), ()),
    ],
)
def test_numpy_s_notation(equation, a, b):
    for device in "interp", *GPUS:
        check(equation, integers(*a), integers(*b), device)


def test_strides_are_gathered_and_not_copied(launched):
    interp = cubec.device("interp")
    a, b = integers(6, 4, 9, 10), integers(5, 7, 3)
    left, right = interp.tensor(a)[::2, 1:, :5, ::2], interp.tensor(b).transpose(1, 2, 0)
    result = ops.einsum("abcd,ebd->cae", left, right)
    assert launched == ["in_stages"]
    assert_array_equal(result.numpy(), np.einsum("abcd,ebd->cae", a[::2, 1:, :5, ::2], b.transpose(1, 2, 0)))


@pytest.mark.parametrize(
    "equation, a, b, kernels",
    [
        ("bhsd,hde->bse", (4, 2, 24, 64), (2, 64, 72), ["pipelined"]),
        ("acbd,cedf->abef", (3, 2, 16, 64), (2, 2, 64, 64), ["pipelined"]),
        ("abk,kcb->ca", (136, 8, 8), (8, 128, 8), ["transpose", "pipelined"]),
    ],
)
def test_hopper_takes_boxes_of_several_axes(launched, monkeypatch, equation, a, b, kernels):
    monkeypatch.setattr(contraction_calls, "_LEAST_PRODUCTS", 0)
    for device in cubec.device("interp", arch="sm_90a"), *map(cubec.device, GPUS):
        launched.clear()
        check(equation, integers(*a, dtype="f2"), integers(*b, dtype="f2"), device)
        assert launched[-1] == kernels[-1] or "wgmma" not in device.features
        assert launched == kernels or device.api != "interp"


def test_narrow_integers_are_summed_in_wide_ones():
    a, b = np.full((3, 5, 9), 100, "i1"), np.full((5, 7), 100, "i1")
    assert check("ijl,jk->ik", a, b, "interp").dtype == np.int32


def test_a_sum_over_one_operand_s_own_axis_is_not_rounded():
    check("i,j->j", np.full(1024, 128, "f2"), np.array([2**-10, -0.25], "f2"), "interp")


@pytest.mark.parametrize("name", GPUS)
def test_random_equations(name):
    random = np.random.default_rng(0)
    for _ in range(24):
        extents = dict(zip("abcde", random.choice([1, 2, 3, 8, 16, 40], 5).tolist(), strict=True))
        terms = ["".join(random.choice(list(extents), random.integers(1, 5))) for _ in range(2)]
        result = "".join(label for label in random.permutation(sorted(set("".join(terms)))) if random.random() < 0.6)
        a, b = (integers(*map(extents.get, term[::-1])).T for term in terms)
        check(f"{terms[0]},{terms[1]}->{result}", a, b, name)


@pytest.mark.parametrize("device", GPUS or ["opencl"], indirect=True)
def test_a_repeated_call_uses_its_own_arrays(device):
    gpu, a, b = cubec.device(device), integers(2, 9, 16), integers(2, 9, 16)[::-1]
    left, right = gpu.tensor(a), gpu.tensor(b)
    for (x, y), expected in ((left, left), (a, a)), ((left, right), (a, b)), ((right, left), (b, a)):
        assert_array_equal(ops.einsum("bqd,bkd->bkq", x, y).numpy(), np.einsum("bqd,bkd->bkq", *expected))


def test_out_is_filled_and_cannot_be_an_operand():
    interp, a, b = cubec.device("interp"), integers(5, 5), integers(5, 5).T
    left, right, out = interp.tensor(a), interp.tensor(b), interp.zeros((5, 5))
    assert ops.einsum("ij,jk->ik", left, right, out=out) is out
    assert_array_equal(out.numpy(), a @ b)
    with pytest.raises(cubec.LaunchError, match="same memory as `a`"):
        ops.einsum("ij,jk->ik", left, right, out=left)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"equation": 3}, "must be text"),
        ({"equation": "ij->i"}, "names 1 operand"),
        ({"equation": "ij,j2->i"}, "must be letters"),
        ({"equation": "ijk,jk->i"}, "`a` has rank 2, and 3 subscripts"),
        ({"equation": "i...,jk->i"}, "the result needs `...`"),
        ({"equation": "ij,jk->iz"}, "`z` is in neither operand"),
        ({"equation": "ij,jk->ii"}, "`i` is repeated"),
        ({"equation": "ii,jk->ik"}, "labelled `i` differ"),
        ({"equation": "ij,kj->ik"}, "`j` has the extent 4 in `a` and 5 in `b`"),
        ({"b": integers(4, 5, dtype="f2")}, "cast one of them"),
        ({"b": None}, "`b` must be an array"),
        ({"out": integers(5, 3)}, "`out` must hold"),
    ],
)
def test_a_wrong_call_is_refused(change, words):
    with pytest.raises(cubec.LaunchError, match=words):
        ops.einsum(**{"equation": "ij,jk->ik", "a": integers(3, 4), "b": integers(4, 5), "device": "interp"} | change)
