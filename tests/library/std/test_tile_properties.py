"""Random spaces, levels, strides, widths and projections agree with NumPy, or are refused for a reason that holds."""

import os
from math import prod

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import GPUS
from support.paths import SUPPORT

import cubec
from cubec import tile

KERNELS = cubec.load(SUPPORT / "tiles.cube")
# A longer hunt: CUBEC_TILE_CASES=500 pytest tests/library/std/test_tile_properties.py
CASES = int(os.environ.get("CUBEC_TILE_CASES", "6"))


class Case:
    """An operand over the axes i, j and k, and the value that it has at each position."""

    def __init__(self, seed, device):
        self.random = random = np.random.default_rng(seed)
        self.extents = {name: self.pick(1, 3, 4, 8, 8, 12, 16) for name in "ijk"}
        space, cut = tile.Space(**self.extents), "ijk"
        if random.random() < 0.25:
            space, cut = space.merged(m=["j", "k"]), "im"
        space = space.dynamic(self.pick(*"ijk")) if random.random() < 0.3 else space
        levels = [tile.cubes(**{name: self.pick(1, 3, 4, 8, 8, 16) for name in cut})]
        self.is_staged = random.random() < 0.5
        if not self.is_staged:
            levels.append(self.pick(tile.units, tile.planes, tile.loop)(**{self.pick(*cut): self.pick(1, 3, 4, 8)}))
        self.plan, self.boundary = tile.Launcher(space, levels, device, units=64), self.pick("zero", "zero", "clamp")
        self.is_gathered = random.random() < 0.5
        self.terms = [
            self.gather(name) if self.is_gathered else ({name: 1}, 0, 1) for name in random.permutation([*"ijk"])
        ]
        shape = [
            self.pick(2, 8, 16, 24) if self.is_gathered else self.extents[next(iter(each))] for each, *_ in self.terms
        ]
        steps, starts = [self.pick(1, 1, 1, 2) for _ in shape], [self.pick(0, 0, 0, 2, 4) for _ in shape]
        whole = [start + extent * step for start, extent, step in zip(starts, shape, steps, strict=True)]
        order = random.permutation(3) if random.random() < 0.3 else np.arange(3)
        stored = np.arange(1, np.prod(whole) + 1, dtype="f4").reshape([whole[axis] for axis in order])
        index = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
        self.values, self.buffer = (
            each.transpose(*np.argsort(order).tolist())[index] for each in (stored, device.tensor(stored))
        )
        self.width, self.in_stride_order = (
            self.pick(None, None, 1, 2, 4),
            not self.is_gathered and random.random() < 0.5,
        )

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def gather(self, name):
        coefficients = {self.pick(*"ijk"): self.pick(1, 2, 4, -1)} if self.random.random() < 0.4 else {}
        return coefficients | {name: self.pick(1, 1, 1, 2, -1)}, self.pick(0, 0, -4, -1, 4), self.pick(1, 1, 1, 1, 3)

    def build(self):
        started = self.plan.arg(self.buffer).boundary(self.boundary)
        started = started.vectorize(self.width) if self.width else started
        if not self.is_gathered:
            started = started.axes(*(str(next(iter(each))) for each, *_ in self.terms))
            return (started.in_stride_order() if self.in_stride_order else started).build()
        sums = [
            sum(step * tile.axis(str(name)) for name, step in each.items()) + offset for each, offset, _ in self.terms
        ]
        return started.gathered(
            *(each // divisor for each, (*_, divisor) in zip(sums, self.terms, strict=True))
        ).build()

    def coordinates(self):
        grid = dict(zip("ijk", np.indices(tuple(self.extents.values())), strict=True))
        return [
            (sum(step * grid[name] for name, step in each.items()) + offset) // by for each, offset, by in self.terms
        ]

    def clamped(self):
        return [
            np.clip(each, 0, extent - 1) for each, extent in zip(self.coordinates(), self.values.shape, strict=True)
        ]

    def expected(self):
        wanted, clamped = self.coordinates(), self.clamped()
        return self.values[tuple(clamped)] * (np.equal(wanted, clamped).all(0) | (self.boundary == "clamp"))


def test_what_is_derived_holds_at_every_position():
    refused = widened = unchecked = 0
    for seed in range(400):
        case = Case(seed, cubec.device("interp"))
        try:
            spec = case.build().spec
        except tile.Refusal as refusal:
            assert refusal.reason is tile.Reason.WIDTH, seed
            stated, case.width = case.width, None
            assert case.build().spec.width < stated, seed
            refused += 1
            continue
        coordinates = case.coordinates()
        for dimension, is_checked in zip(spec.dimensions, spec.is_checked, strict=True):
            along = coordinates[dimension.source]
            assert is_checked or (along.min() >= 0 and along.max() < dimension.extent), seed
            unchecked += not is_checked
        if spec.width > 1:
            if case.boundary == "clamp":
                coordinates = case.clamped()
            steps = zip(coordinates, case.buffer.strides, strict=True)
            addresses = case.buffer.region.address // 4 + sum(each * stride for each, stride in steps)
            lines = np.moveaxis(addresses, "ijk".index(spec.line_axis), -1).reshape(-1, spec.width)
            assert (np.diff(lines) == 1).all() and not (lines[:, 0] % spec.width).any(), seed
            widened += 1
    assert min(refused, widened, unchecked) >= 20


@pytest.mark.parametrize("seed", range(CASES))
def test_a_copy_agrees_with_numpy(seed):
    for device in cubec.device("interp", arch=[None, "sm_80", "sm_90a"][seed % 3]), *map(cubec.device, GPUS):
        case = Case(seed, device)
        case.width, out = None, np.full(tuple(case.extents.values()), -1, "f4")
        kernel = KERNELS.staged_copy if case.is_staged else KERNELS.copy
        kernel(case.build(), case.plan.arg(out).axes(*"ijk").build())
        assert_array_equal(out, case.expected())


class Stored:
    """A matrix in tiles that nest to a random depth on each axis, with NaN wherever the matrix does not reach."""

    def __init__(self, random, names, extents, dtype="f4", sizes=(1, 2, 3, 4, 8)):
        self.names, self.tiles = names, [str(each) for each in random.choice([*names], random.integers(1, 6))]
        inner = [int(random.choice(sizes)) for _ in self.tiles]
        self.lay_out(extents, inner, dtype, has_gaps=random.random() < 0.25)

    def lay_out(self, extents, inner, dtype, has_gaps=False):
        size = {name: prod(n for n, own in zip(inner, self.tiles, strict=True) if own == name) for name in self.names}
        shape = [-(-extent // size[name]) for name, extent in zip(self.names, extents, strict=True)] + inner
        self.positions = [np.zeros(shape, int) for _ in self.names]
        for name, digit, count in zip([*self.names, *self.tiles], np.indices(shape), shape, strict=True):
            at = self.names.index(name)
            self.positions[at] = self.positions[at] * count + digit
        self.inside = np.less(np.stack(self.positions, -1), extents).all(-1)
        self.whole = np.full([*shape[:-2], shape[-2] + has_gaps, shape[-1]], np.nan, dtype)
        self.index = np.s_[..., : shape[-2], :]

    def filled(self, matrix):
        whole = self.whole.copy()
        whole[self.index][self.inside] = matrix[tuple(each[self.inside] for each in self.positions)]
        return whole

    def arg(self, plan, whole):
        return plan.arg(whole[self.index]).axes(*self.names).tiled(*self.tiles)


@pytest.mark.parametrize("seed", range(2 * CASES))
def test_nested_storage_is_read_and_written_as_its_matrix(seed):
    for device in cubec.device("interp", arch=[None, "sm_80", "sm_90a"][seed % 3]), *map(cubec.device, GPUS):
        random = np.random.default_rng(seed)
        extents, window = random.choice([5, 16, 24, 40], 2).tolist(), random.choice([3, 4, 8, 16], 2).tolist()
        space, is_staged = tile.Space(i=extents[0], j=extents[1]), random.random() < 0.5
        levels = [tile.cubes(i=window[0], j=window[1]), *[tile.units(i=2, j=4)] * (not is_staged)]
        plan = tile.Launcher(space.dynamic() if random.random() < 0.3 else space, levels, device, units=32)
        matrix = np.arange(1, prod(extents) + 1, dtype="f4").reshape(extents)
        source, result = (Stored(random, "ij", extents) for _ in range(2))
        x, out = source.filled(matrix), result.whole.copy()
        if seed % 2:
            x, out = device.tensor(x), device.tensor(out)
        (KERNELS.staged_copy if is_staged else KERNELS.copy)(source.arg(plan, x).build(), result.arg(plan, out).build())
        assert_array_equal(out, result.filled(matrix))


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("boundary", ["zero", "clamp"])
def test_neighbours_in_nested_storage_stop_at_the_axes(seed, boundary):
    random, device = np.random.default_rng(seed), cubec.device("interp", arch="sm_90a")
    matrix, source = np.arange(1, 71, dtype="f4").reshape(7, 10), Stored(random, "ij", (7, 10))
    plan = tile.Launcher(tile.Space(i=7, j=10), [tile.cubes(i=4, j=8), tile.units(i=1, j=1)], device)
    x = source.arg(plan, source.filled(matrix)).boundary(boundary).build()
    padded, out = np.pad(matrix, 2, "edge" if boundary == "clamp" else "constant"), np.zeros_like(matrix)
    for kernel in KERNELS.diagonal_neighbours, KERNELS.diagonal_blocks:
        kernel(x, plan.arg(out).axes("i", "j").build())
        assert_array_equal(out, padded[:-4, 4:] + padded[4:, :-4])
        out[:] = 0


@pytest.mark.parametrize("seed", range(CASES))
def test_a_buffer_of_any_extent_ends_where_it_or_its_axis_does(seed):
    for device in cubec.device("interp", arch=[None, "sm_80", "sm_90a"][seed % 3]), *map(cubec.device, GPUS):
        random = np.random.default_rng(seed)
        extents, levels = random.choice([8, 12, 20], 2).tolist(), [tile.cubes(i=8, j=8)]
        plan, sources = tile.Launcher(tile.Space(i=extents[0], j=extents[1]), levels, device, units=32), set()
        for _ in range(3):
            x = random.integers(1, 99, random.choice([4, 12, 24], 2)).astype("f4")
            out = np.full(random.choice([4, 12, 24], 2), -1, "f4")
            expected, (rows, columns) = out.copy(), np.minimum(extents, out.shape)
            expected[:rows, :columns] = np.pad(x, (0, 24))[:rows, :columns]
            bound = [plan.arg(each).axes("i", "j").boundary(any_extent=True).build() for each in (x, out)]
            KERNELS.staged_copy(*bound)
            assert_array_equal(out, expected)
            sources.add(KERNELS.staged_copy.emit("cuda:sm_90a", *bound))
        assert len(sources) == 1


@pytest.mark.parametrize("tiles", [None, (2, 4), (4, 2)])
@pytest.mark.parametrize("shape", [(4, 4), (4, 24), (20, 8)])
def test_a_clamped_buffer_of_any_extent_repeats_its_last_value(device, shape, tiles):
    x = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    plan = tile.Launcher(tile.Space(i=12, j=16), [tile.cubes(i=8, j=8), tile.units(i=1, j=1)], device, units=32)
    arg = plan.arg(x).axes("i", "j")
    if tiles:
        stored = x.reshape(shape[0] // tiles[0], tiles[0], -1, tiles[1]).transpose(0, 2, 1, 3).copy()
        arg = plan.arg(stored).axes("i", "j").tiled()
    source, whole = arg.boundary("clamp", any_extent=True).build(), np.pad(x, (0, 16), "edge")[:12, :16]
    padded = np.pad(whole, 2, "edge")
    diagonals = padded[:-4, 4:] + padded[4:, :-4]
    for name, expected in ("staged_copy", whole), ("diagonal_neighbours", diagonals), ("diagonal_blocks", diagonals):
        getattr(KERNELS, name)(source, plan.arg(out := np.zeros_like(whole)).axes("i", "j").build())
        assert_array_equal(out, expected)
