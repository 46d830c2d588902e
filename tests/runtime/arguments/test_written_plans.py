"""A plan as a file or a mapping, and a kernel that binds plain arrays by it."""

import pickle
import re
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import tile_references as reference
from support.replays import REPLAYING, python_calls, refused, warm
from support.tile_references import LINEAR_GELU, LINEAR_GELU_PLAN, PLANS, TILES

import cubec
from cubec import tile

KERNELS, RANDOM = cubec.load(TILES), np.random.default_rng(0)
COPY = {
    "space": {"b": "dynamic", "m": "dynamic", "k": "dynamic"},
    "levels": [{"cubes": {"b": 1, "m": 4, "k": 8}}],
    "units": 8,
    "operands": {name: {"axes": ["m", "k"], "batches": ["b"]} for name in ("stored", "rows")},
}


def numbers(*shape):
    return RANDOM.integers(-3, 4, shape).astype("f4")


def planned(name):
    return getattr(KERNELS, name).using(plan=PLANS / f"{name}.toml", device="interp")


def with_source(**steps):
    return COPY | {"operands": COPY["operands"] | {"stored": steps}}


def test_a_file_is_its_mapping_however_it_was_saved(tmp_path):
    text = LINEAR_GELU_PLAN.read_text("utf-8")
    (tmp_path / "saved.toml").write_bytes(("# é\n" + text).replace("\n", "\r\n").encode("utf-8-sig"))
    plans = [tile.load(each) for each in (LINEAR_GELU_PLAN, str(tmp_path / "saved.toml"), tomllib.loads(text))]
    assert len({*plans, tile.load(plans[0]), pickle.loads(pickle.dumps(plans[0]))}) == 1
    assert plans[0] != tile.load(tomllib.loads(text.replace("ring = 4", "ring = 3")))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"level": []}, "the plan: there is no key `level`; did you mean `levels`"),
        ({"space": {}}, "at `space`: a space has 1 to 32 axes"),
        ({"space": {"m": "any"}}, 'at `space.m`: unless it is "dynamic", it must be a whole number from 0 up'),
        ({"space": {"m": 2**63}}, f"at `space.m`: .* from 0 to {2**62}, not"),
        ({"merged": {"all": "mk"}}, "at `merged.all`: it must be a list"),
        ({"merged": {"all": ["m", "z"]}}, "at `merged`: a part of `all` cannot be 'z'"),
        ({"cubes": 0}, 'at `cubes`: unless it is "processors"'),
        ({"units": True}, "at `units`: it must be a whole number"),
        ({"levels": [{"cubes": {"m": 4}, "loop": {"k": 4}}]}, "at `levels`: a level has one of"),
        ({"levels": [{"cubes": {"z": 4}}]}, "at `levels`: an axis of the level for cubes cannot be 'z'"),
        ({"levels": [{"cubes": {"m": 0}}]}, "at `levels.cubes`: the tile of `m` must be"),
        ({"levels": [{"cubes": {"m": 4}, "ring": 2}]}, "at `levels.ring`: only a loop has a ring"),
        ({"features": {"wgma": {}}}, "at `features.wgma`: .* did you mean `wgmma`"),
        ({"features": {"tma": {"space": {}}}}, "at `features.tma`: there is no key `space`"),
        ({"operands": []}, "at `operands`: it must be a table"),
        (with_source(axis=["m"]), "at `operands.stored`: there is no key `axis`; did you mean `axes`"),
        (with_source(axes="mk"), "at `operands.stored.axes`: it must be a list"),
        (with_source(axes=["m", ["k"]]), "at `operands.stored.axes`: an axis of `stored` cannot be"),
        (with_source(vectorize=3), "at `operands.stored.vectorize`: `stored` cannot have lines of 3"),
        (with_source(packed="q3"), "at `operands.stored.packed`: "),
        (with_source(unbound="f33"), "at `operands.stored.unbound`: "),
        (with_source(in_stride_order="yes"), "at `operands.stored.in_stride_order`: it must be True or False"),
        (with_source(axes=["m"], tiled=[{"m": 0}]), "at `operands.stored.tiled`: the extent along `m`"),
        (with_source(axes=["m"], tiled=[{"k": 4}]), "at `operands.stored`: a tiled axis of `stored` cannot be 'k'"),
        (with_source(axes=["m"], gathered=["k"]), "at `operands.stored`: `stored` has both a projection and labels"),
        (with_source(gathered=["2*z"]), "at `operands.stored.gathered`: an axis cannot be 'z'"),
        (with_source(gathered=["m * k"]), "at `operands.stored.gathered`: `m` can be multiplied only by a whole"),
        (with_source(gathered=["m // k"]), "`m` can be divided only by a whole number, not by `k`"),
        (with_source(gathered=["m // 2 + k"]), "divide last"),
        *((with_source(gathered=[each]), "is no coordinate") for each in ("m +", "m % 2", "exit()", "1 // 0", "\0")),
    ],
)
def test_a_mistake_is_named_with_its_key(change, words):
    with pytest.raises(tile.Refusal, match=words):
        tile.load(COPY | change)


def test_a_bad_file_is_named(tmp_path):
    for text, words in ("space = {", " is not TOML: "), ("[space]\nm = -1", ", at `space.m`: "):
        (file := tmp_path / "plan.toml").write_text(text)
        with pytest.raises(tile.Refusal, match=re.escape(f"{file}{words}")):
            tile.load(file)
    with pytest.raises(cubec.Error, match=r"cannot read .*absent\.toml"):
        KERNELS.untile.using(plan=tmp_path / "absent.toml")
    with pytest.raises(cubec.LaunchError, match="`plan` must be the name of a TOML file"):
        KERNELS.untile.using(plan=3)


def test_a_target_with_a_feature_takes_its_own_levels():
    hopper = cubec.device("interp", arch="sm_90a")
    kernel = cubec.load(LINEAR_GELU, hopper).linear_gelu.using(plan=LINEAR_GELU_PLAN)
    arrays = [
        each.astype("f2") / 4 for each in (numbers(1, 20, 64), numbers(24, 64).T, numbers(24), numbers(1, 20, 24))
    ]
    operands, _ = kernel._launcher.adapted(tuple(arrays), {}, kernel._options)
    assert operands["a"]._facts["spec"].delivery.name == "tma"
    for typed in arrays, [each.astype("f4") for each in arrays]:
        typed[3][:] = 0
        kernel(*typed)
        assert_allclose(typed[3], reference.linear_gelu(*typed[:3]), atol=2e-3)


@pytest.mark.parametrize("name", REPLAYING)
def test_new_sizes_compile_nothing_and_a_repeated_call_is_as_cheap_as_a_plain_one(name, named_device):
    device = cubec.device(named_device(name))
    copy = cubec.load(TILES).untile.using(plan=COPY)
    for shape in (2, 5, 16), (1, 1, 4), (3, 40, 8), (2, 0, 8), (2, 5, 16):
        x, out = device.tensor(numbers(*shape)), device.zeros(shape)
        warm(copy, x, out)
        assert_array_equal(out.numpy(), x.numpy())
    # TMA describes no empty array.
    assert len(copy._launcher._variants) == 1 + ("tma" in device.features)
    plain = cubec.compile(
        "#[launch(units = 1)] kernel fn f(x: &Tensor<f32>, y: &mut Tensor<f32>) { y[0, 0, 0] = 1; }"
    ).f
    warm(plain, x, out)
    assert python_calls(copy, x, out) <= python_calls(plain, x, out)
    refused("`rows` has 15 along `k`, whose extent is 16", copy, x, device.zeros((2, 5, 15)))
    assert "__global__" in copy.emit("cuda", x, out)
    # A host array takes another way, and a repeat must read the array that it is given.
    for host in numbers(2, 5, 16), numbers(2, 5, 16), numbers(2, 5, 16), numbers(16, 5, 2).T:
        copy(host, out)
        assert_array_equal(out.numpy(), host)


def test_a_batch_of_one_or_none_is_broadcast_and_a_view_is_an_operand():
    copy = pickle.loads(pickle.dumps(KERNELS.untile.using(plan=COPY, device="interp")))
    x = numbers(3, 5)
    for source in x, x[None], cubec.view(x.reshape(-1), cubec.layout.plain((3, 5))):
        copy(source, out := np.zeros((2, 3, 5), "f4"))
        assert_array_equal(out, [x, x])
    refused("`rows` is written, and is broadcast", copy, out, x[None])
    copy(x, single := np.zeros_like(x))
    assert_array_equal(single, x)
    unnamed = COPY | {"space": COPY["space"] | {"z": "dynamic"}}
    refused("`z` is dynamic in the plan, and no argument gives its extent", copy.using(plan=unnamed), x, single)
    refused("`stored` is bound by the plan, so it must be an array or a view, not 3", copy, 3, out)
    refused("`line` is a tile, and the plan has no such operand", KERNELS.pick.using(plan=COPY), x, x)


def test_a_view_with_its_own_layout_must_state_its_shape():
    layout = """
        struct Rows { count: usize }
        impl Layout for Rows {
            type Coords = (usize, usize);
            type Source = usize;
            fn to_source(&self, pos: (usize, usize)) -> usize { pos.0 * 5 + pos.1 }
            fn shape(&self) -> (usize, usize) { (self.count, 5) }
        }"""
    module = cubec.compile(TILES.read_text("utf-8") + layout, "interp")
    copy, rows, x, out = module.untile.using(plan=COPY), module.Rows(3), numbers(15), numbers(3, 5)
    refused("`stored` is a view that ends in a layout .* `cubec.layout.slice", copy, cubec.view(x, rows), out)
    with pytest.raises(tile.Refusal, match="`x` is a view that ends in a layout"):
        tile.Launcher(tile.Space(m=3, k=5), device="interp").arg(cubec.view(x, rows), "x")
    copy(cubec.view(x, rows, cubec.layout.slice((0, 0), (3, 5))), out)
    assert_array_equal(out.ravel(), x)


def test_gathered_packed_tiled_and_unbound_operands():
    pixels, taps, image = numbers(2, 5, 6, 3), numbers(4, 3, 3, 3), numbers(2, 3, 3, 4)
    planned("convolve")(pixels, taps, image)
    assert_array_equal(image, reference.convolved(pixels, taps, 3, 3))
    refused("`image` has 2 along `n`, whose extent is 1", planned("convolve"), pixels[:1], taps, image)

    words, values, largest = RANDOM.integers(0, 2**32, (3, 2), "u4"), numbers(3, 13), numbers(3, 1)
    planned("unpack")(words, values=values, largest=largest)
    assert_array_equal(values, reference.unpacked(words, 13))
    assert_array_equal(largest[:, 0], values.max(1))
    refused("`staged` is unbound in .*unpack.toml", planned("unpack"), words, values, values, largest)

    stored, rows = numbers(2, 2, 2, 2, 2, 4), numbers(7, 9)
    planned("untile")(stored, rows)
    assert_array_equal(rows, reference.untiled(stored, 7, 9))
    refused("dimension 3 must be 2 in a stored tile", planned("untile"), numbers(2, 2, 2, 4, 2, 2), rows)


def test_a_merged_axis_gives_its_one_unknown_part():
    plan = {
        "space": {"m": "dynamic", "k": 4},
        "merged": {"all": ["m", "k"]},
        "levels": [{"cubes": {"all": 8}}],
        "operands": {"line": {"axes": ["all"]}, "picked": {"axes": ["all"]}},
    }
    pick, x = KERNELS.pick.using(plan=plan, device="interp"), numbers(12)
    pick(x, out := np.zeros(12, "f4"))
    assert_array_equal(out, x)
    refused("`line` has 11 along `all`", pick, x[:11], out[:11])


def test_a_plan_must_have_one_writer_at_any_size():
    plan = {
        "space": {"m": 4, "k": "dynamic"},
        "levels": [{"cubes": {"m": 4}}, {"units": {"k": 8}}],
        "operands": {"x": {"axes": ["m", "k"]}, "out": {"axes": ["m"]}},
    }
    source = """
        use std::tile::{Same, Sum, Tile};
        #[launch(cubes = out.cubes(), cube_dim = out.units())]
        kernel fn sums(x: &Tile<f32>, out: &mut Tile<f32>) {
            for block in out.walk() { for part in block.walk() { out.at(part).reduce_from(x, Sum, Same); } }
        }"""
    sums, x, out = cubec.compile(source, "interp").sums, numbers(4, 8), numbers(4)
    sums.using(plan=plan | {"space": {"m": 4, "k": 8}})(x, out)
    assert_array_equal(out, x.sum(1))
    with pytest.raises(cubec.CompileError, match="share"):
        sums.using(plan=plan)(x, out)


@pytest.mark.parametrize("name", REPLAYING[:1])
def test_plans_are_candidates_for_tuning(name, named_device):
    device = cubec.device(named_device(name))
    reordered = with_source(axes=["m", "k"], batches=["b"], in_stride_order=True)
    tuned = cubec.autotune(KERNELS.untile, {"plan": [reordered, COPY]}, seconds=0.05)
    x, out = numbers(2, 16, 6).swapaxes(1, 2), device.zeros((2, 6, 16))
    assert tuned.tune(x, out)["plan"] in (reordered, COPY)
    assert not out.numpy().any()
    tuned(x, out)
    assert_array_equal(out.numpy(), x)
