"""A fixed sample of the random programs. scripts/random_programs.py runs any number of them."""

from random import Random

import pytest
from hypothesis import HealthCheck, given, settings, strategies
from support.random_programs import batch, compare
from support.random_programs.blocks import statements
from support.random_programs.blocks.kernel import BlockKernel

from cubec.compiler import arithmetic
from cubec.compiler.blocks.frames import Spread

PROGRAMS_PER_KERNEL = 8
BLOCK_SEEDS = 19, 34, 48


@pytest.mark.parametrize("seed", range(8))
def test_a_device_agrees_with_the_interpreter(fast_device, seed):
    ((programs, devices),) = batch.seeded(seed, PROGRAMS_PER_KERNEL, [fast_device])
    for failure in compare.check(programs, devices):
        pytest.fail(compare.describe(programs, compare.shrink(programs, failure, 30)), pytrace=False)


def assert_block_kernels_agree(device):
    for seed in BLOCK_SEEDS:
        ((kernel, devices),) = statements.seeded(seed, [device])
        for failure in compare.check(kernel, devices):
            pytest.fail(compare.describe(kernel, compare.shrink(kernel, failure, 30)), pytrace=False)


def test_block_kernels_on_a_device(fast_device):
    assert_block_kernels_agree(fast_device)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942", "gfx1100"])
def test_block_kernels_on_an_interpreted_gpu(arch):
    assert_block_kernels_agree(arch)


def test_a_fault_in_a_block_kernel_is_found_shrunk_and_saved(monkeypatch, tmp_path):
    monkeypatch.setenv("CUBEC_CACHE_MEGABYTES", "0")
    ((kernel, devices),) = statements.seeded(14, ["sm_80"])
    with monkeypatch.context() as faulty:
        faulty.setattr(Spread, "offset", lambda *_: 0)
        size, (failure,) = len(kernel.source), compare.check(kernel, devices)
        left = compare.shrink(kernel, failure, 200)
        assert len(kernel.source) < size
        kernel.save(tmp_path)
        assert compare.check(BlockKernel.load(tmp_path), devices) == [left]
    assert not compare.check(BlockKernel.load(tmp_path), devices)


@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(strategies.randoms(use_true_random=False, note_method_calls=False))
def test_the_constant_folder_agrees_with_the_interpreter(random):
    programs = batch.generate(random, 1)
    failures = compare.check(programs, [])
    assert not failures, compare.describe(programs, failures[0])


def test_a_fault_is_found_shrunk_and_saved(monkeypatch, tmp_path):
    monkeypatch.setenv("CUBEC_CACHE_MEGABYTES", "0")
    with monkeypatch.context() as faulty:
        faulty.setitem(arithmetic._INTEGER, "xor", lambda a, b: a | b)
        programs = batch.generate(Random(0), 3)
        size, (failure,) = len(programs.source), compare.check(programs, [])
        assert failure.kind == "differs"
        left = compare.shrink(programs, failure, 200)
        assert len(programs.source) < size / 3
        programs.save(tmp_path)
        assert compare.check(batch.Batch.load(tmp_path), []) == [left]
    assert not compare.check(batch.Batch.load(tmp_path), [])
