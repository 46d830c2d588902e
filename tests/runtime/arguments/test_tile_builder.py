"""The builder of tile operands: what it derives, what it refuses, and how an operand is bound again."""

import pickle

import numpy as np
import pytest

import cubec
from cubec import tile
from cubec.tile import Reason

INTERP, HOPPER = cubec.device("interp"), cubec.device("interp", arch="sm_90a")
LEVELS = [tile.cubes(m=64, n=64), tile.loop(k=64)]
M, K = tile.axis("m"), tile.axis("k")


def plan(device=INTERP, levels=LEVELS, **changes):
    return tile.Launcher(tile.Space(**{"b": 8, "m": 200, "n": 256, "k": 512} | changes), levels, device)


def arg(*shape, dtype="f16", device=INTERP, levels=LEVELS, index=...):
    return plan(device, levels).arg(device.empty(shape, dtype)[index], "x")


def test_only_what_overhangs_is_checked():
    assert (plan().grid, plan().cubes, plan().overhangs) == ((4, 4), 16, ("m",))
    assert arg(200, 512).axes("m", "k").build().spec.checked == ("m",)
    assert arg(512, 256).axes("k", "n").build().spec.checked == ()
    assert arg(200, 512).axes("m", "k").boundary("unchecked").build().spec.checked == ()


def test_an_inner_level_can_overhang_and_a_dynamic_extent_always_may():
    assert plan(levels=[tile.cubes(n=64), tile.units(n=5)]).overhangs == ("n",)
    dynamic = tile.Launcher(tile.Space(m=256, n=256).dynamic("n"), [tile.cubes(m=64, n=64)], INTERP)
    assert dynamic.overhangs == ("n",)


@pytest.mark.parametrize(
    "extent, projection, checked",
    [
        (711, M + K, ("m",)),
        (710, M + K, ("m + k", "m")),
        (711, M + K - 1, ("m + k - 1", "m")),
        (256, K // 2, ()),
        (512, 511 - K, ()),
    ],
)
def test_a_gather_is_checked_where_it_can_leave_either_end(extent, projection, checked):
    assert arg(extent).gathered(projection).build().spec.checked == checked


def test_the_levels_decide_the_cube():
    assert plan(HOPPER, [tile.cubes(m=64, n=64), tile.planes(m=16, n=32), tile.units(n=1)]).units == 8 * 32
    assert plan(HOPPER, [tile.cubes(m=64, n=64), tile.units(m=4, n=8)]).units == 128
    assert tile.Launcher(tile.Space(m=200), [tile.cubes(m=4)], INTERP, units=96, cubes=7).cubes == 7


def test_batches_align_from_the_right_and_broadcast():
    launcher = plan(h=3)
    for shape, kept in ((8, 3), "bh"), ((8, 1), "b"), ((3,), "h"), ((), ""):
        spec = launcher.arg(INTERP.empty((*shape, 200, 512), "f16")).axes("m", "k").batches("b", "h").build().spec
        assert "".join(map(str, spec.projections)) == kept + "mk"


@pytest.mark.parametrize("weights", [INTERP.empty((256, 512), "f16"), np.empty((256, 512), "f2")])
def test_stride_order_keeps_the_lines_of_a_transpose(weights):
    spec = plan().arg(weights.T).axes("k", "n").in_stride_order().build().spec
    assert (spec.shape, spec.strides, spec.width) == ((256, 512), (512, 1), 8)


@pytest.mark.parametrize("width, bound", [(1, 1), (4, 1), (8, 1), (16, 2)])
def test_packed_values_are_bound_in_words(width, bound):
    assert arg(256, 64, dtype="u32").axes("n", "k").packed("q4").vectorize(width).build().spec.bound_width == bound


def test_the_best_delivery_is_the_default():
    ampere = cubec.device("interp", arch="sm_80")
    for device, index, best in (HOPPER, ..., "tma"), (ampere, ..., "async"), (INTERP, ..., "registers"):
        assert arg(200, 512, device=device, index=index).axes("m", "k").build().spec.delivery == best
    assert arg(200, 513, device=HOPPER, index=np.s_[:, 1:]).axes("m", "k").build().spec.delivery == "registers"


def test_a_stored_block_is_one_run_at_the_level_that_matches_it():
    assert arg(8, 4, 64, 64).axes("k", "n").tiled().build().spec.runs == (2,)
    assert arg(16, 8, 32, 32).axes("k", "n").tiled().build().spec.runs == ()


def test_a_derivation_is_shared_by_all_but_a_worse_alignment():
    whole = INTERP.empty((400, 520), "f16")
    first, second, shifted = (
        plan().arg(part).axes("m", "k").build().spec
        for part in (whole[:200, :512], whole[200:, :512], whole[:200, 2:514])
    )
    assert first is second
    assert (first.width, shifted.width) == (8, 2)


def test_plans_and_operands_print_as_tables():
    assert str(plan(b=1)).splitlines() == [
        "plan on interp: a grid of 4 x 4, for 16 cubes of 256 units",
        "  axis  extent  cubes   loop (ring of 2)  overhangs",
        "  b     1                                 no",
        "  m     200     4 x 64                    yes",
        "  n     256     4 x 64                    no",
        "  k     512             8 x 64            no",
    ]
    assert str(arg(400, 512).gathered(2 * M - 1, "k").build()).splitlines() == [
        "x: f16 in lines of 8, delivered by registers, zero past the end of m",
        "  coordinate  extent  stride  checked",
        "  2*m - 1     400     512     zero",
        "  k           512     1       no",
    ]


def matrix(**options):
    return arg(200, 512, **options).axes("m", "k")


def bound():
    return matrix().build()


REFUSALS = [
    (Reason.BAD_VALUE, "extent of `m` must be a whole number", lambda: tile.Space(m=-1)),
    (Reason.BAD_VALUE, "tile of `m`", lambda: tile.cubes(m=0)),
    (Reason.BAD_VALUE, "only a loop has a ring", lambda: tile.cubes(m=1).in_ring(3)),
    (Reason.BAD_VALUE, "two axes", lambda: tile.Space(m=1, n=2).merged(m=["n"])),
    (Reason.BAD_VALUE, "divide last", lambda: M // 2 + 1),
    (Reason.BAD_VALUE, "must be an array or a view", lambda: plan().arg([1, 2])),
    (Reason.BAD_VALUE, "cannot be 'clmp'.*clamp", lambda: matrix().boundary("clmp")),
    (Reason.BAD_VALUE, r"no axis name.*Space\(m=200\)", lambda: tile.Space({"m": 4})),
    (Reason.BAD_VALUE, r"64 has no axis name.*tile.loop", lambda: tile.loop(64)),
    (Reason.BAD_VALUE, "extent of `n` must be a whole number", lambda: tile.Space(n=10**5000)),
    (Reason.BAD_VALUE, "parts of `all` must be a short list, not None", lambda: tile.Space(m=1).merged(all=None)),
    (Reason.BAD_VALUE, "parts of `all` must be a short list, not a set", lambda: tile.Space(m=1).merged(all={"m"})),
    (Reason.BAD_VALUE, "taker of a level", lambda: tile.Level("warps", ())),
    (Reason.BAD_VALUE, "name of an axis must be a string", lambda: tile.axis(["m"])),
    (Reason.BAD_VALUE, "no such operation", lambda: M / 2),
    (Reason.BAD_VALUE, "name of an operand", lambda: plan().arg(np.ones(4), [])),
    (Reason.BAD_VALUE, "shape of `operand`", lambda: plan().unbound(4, "f32")),
    (Reason.BAD_VALUE, "needs 1 strides", lambda: plan().unbound([4], "f32", np.ones(2, int))),
    (Reason.BAD_VALUE, "`or_narrower`", lambda: matrix().vectorize(2, np.ones(2))),
    (Reason.UNKNOWN_AXIS, "an axis of `x` cannot be 'z'", lambda: arg(4).axes("z")),
    (Reason.UNKNOWN_AXIS, "an axis of `x` cannot be 'z'", lambda: arg(4).gathered(M + "z").build()),
    (Reason.UNKNOWN_AXIS, "level for cubes", lambda: plan(levels=[tile.cubes(z=4)])),
    (
        Reason.UNKNOWN_AXIS,
        "cut `all`",
        lambda: tile.Launcher(tile.Space(m=2, n=2).merged(all=["m", "n"]), [tile.cubes(m=1)], INTERP),
    ),
    (Reason.LEVEL_ORDER, "cubes come first", lambda: plan(levels=[tile.units(m=4), tile.cubes(m=1)])),
    (Reason.GRID_LIMIT, "larger tile", lambda: plan(m=2**61, n=2**61)),
    (Reason.CUBE_LIMIT, "4096 units", lambda: plan(levels=[tile.cubes(m=64, n=64), tile.units(m=1, n=1)])),
    (Reason.CUBE_LIMIT, "whole planes", lambda: tile.Launcher(tile.Space(m=4), [tile.planes(m=1)], HOPPER, units=40)),
    (
        Reason.STAGE_LIMIT,
        "shorter ring",
        lambda: matrix(levels=[LEVELS[0], LEVELS[1].in_ring(40)]).delivery("registers").build(),
    ),
    (Reason.STRIDE_ORDER_OF_STATED_LAYOUT, "gathered", lambda: arg(4).gathered(M).in_stride_order().build()),
    (Reason.STRIDE_ORDER_OF_STATED_LAYOUT, "tiled", lambda: arg(4, 64).axes("n").tiled().in_stride_order().build()),
    (Reason.PROJECTION_WITH_LABELS, "leave out `axes`", lambda: matrix().gathered(M, K).build()),
    (Reason.PROJECTION_WITH_LABELS, "`batches`", lambda: arg(4).gathered(M).batches("b").build()),
    (Reason.PROJECTION_OF_TILED, "strided buffer", lambda: arg(4, 64).gathered(M, K).tiled().build()),
    (Reason.PROJECTION_RANK, "2 dimensions and 1 projection", lambda: arg(4, 4).gathered(M).build()),
    (Reason.TOO_MANY_LABELS, "too few dimensions", lambda: arg(512).axes("m", "k").build()),
    (Reason.UNLABELLED, "1 dimension must still be named", lambda: arg(8, 200, 512).axes("m", "k").build()),
    (Reason.EXTENT, "200 along `n`, whose extent is 256", lambda: arg(200, 512).axes("n", "k").build()),
    (Reason.EXTENT, "3 along `b`", lambda: arg(3, 512).axes("k").batches("b").build()),
    (Reason.EXTENT, "3 tiles of 64", lambda: arg(3, 64).axes("n").tiled().build()),
    (Reason.EXTENT, "63 words of 8", lambda: arg(63, dtype="u32").axes("k").packed("q4").build()),
    (Reason.WIDTH, "lines of 3", lambda: matrix().vectorize(3)),
    (Reason.WIDTH, "innermost stride is 2", lambda: arg(1024, index=np.s_[::2]).axes("k").vectorize(2).build()),
    (Reason.WIDTH, "innermost extent, 200.* serves is 8", lambda: arg(200).axes("m").vectorize(16).build()),
    (Reason.WIDTH, "stride 514", lambda: arg(200, 514, index=np.s_[:, :512]).axes("m", "k").vectorize(4).build()),
    (Reason.WIDTH, "address", lambda: arg(513, index=np.s_[1:]).axes("k").vectorize(2).build()),
    (Reason.WIDTH, "whole lines", lambda: arg(512).gathered(K + 1).vectorize(2).build()),
    (Reason.WIDTH, "value by value", lambda: arg(512).gathered(K + 8).boundary("clamp").vectorize(2).build()),
    (Reason.WIDTH, "a tile's extent", lambda: matrix(levels=[tile.loop(k=6)]).vectorize(4).build()),
    (Reason.PACKING, "u32 words", lambda: matrix().packed("q4").build()),
    (Reason.PACKING, "cannot be 'q3'", lambda: matrix().packed("q3")),
    (Reason.DELIVERY, "interp lacks it; it can take registers", lambda: matrix().delivery("tma").build()),
    (Reason.DELIVERY, "lines have 2 bytes", lambda: matrix(device=HOPPER).vectorize(1).delivery("async").build()),
    (Reason.DELIVERY, "does not clamp", lambda: matrix(device=HOPPER).boundary("clamp").delivery("tma").build()),
    (
        Reason.DELIVERY,
        "plain range",
        lambda: arg(400, 512, device=HOPPER).gathered(2 * M, K).delivery("tma").build(),
    ),
    (
        Reason.DELIVERY,
        "computed",
        lambda: arg(64, dtype="u32", device=HOPPER).axes("k").packed("q4").delivery("async").build(),
    ),
    (Reason.DEVICE, "give the launcher that device", lambda: plan(HOPPER).arg(INTERP.empty(4, "f16"))),
    (Reason.NO_MEMORY, "build_spec", lambda: plan().unbound([512], "f32").axes("k").build()),
    (Reason.NO_MEMORY, "no buffer", lambda: matrix().build_spec().rebound(INTERP.empty((200, 512), "f16"))),
    (Reason.BUFFER_KIND, "array of f16", lambda: bound().rebound(INTERP.empty((200, 512), "f32"))),
    (Reason.BUFFER_KIND, "on interp", lambda: bound().rebound(np.empty((200, 512), "f2"))),
    (Reason.BUFFER_KIND, "strides", lambda: bound().rebound(INTERP.empty((512, 200), "f16").T)),
    (Reason.BUFFER_SIZE, "102,400 elements or more", lambda: bound().rebound(INTERP.empty((199, 512), "f16"))),
    (Reason.BUFFER_SIZE, "flat buffer", lambda: bound().rebound(INTERP.empty(102_399, "f16"))),
    (Reason.BUFFER_ALIGNMENT, "multiple of 16 bytes", lambda: bound().rebound(INTERP.empty(102_404, "f16")[4:])),
]


@pytest.mark.parametrize("reason, words, attempt", REFUSALS, ids=[f"{each[0]}: {each[1]}" for each in REFUSALS])
def test_refusal(reason, words, attempt):
    with pytest.raises(cubec.LaunchError, match=words) as caught:
        attempt()
    assert caught.value.reason is reason
    assert pickle.loads(pickle.dumps(caught.value)).reason is reason


def test_each_reason_has_a_case():
    assert {each[0] for each in REFUSALS} == set(Reason)
