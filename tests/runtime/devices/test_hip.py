"""The behaviour suite on the `hip` device, with tests/support/hip_shim in place of hip-python and of the GPU."""

import pytest
from support.hip_suite import run_suite


@pytest.mark.parametrize(
    "files",
    [
        "language launch debugging views*",
        "arguments tensors addresses tracer traced_views recording hip_runtime",
        "operations",
    ],
)
def test_wavefronts_of_64(files):
    run_suite("hip", files)


def test_wavefronts_of_32():
    run_suite("hip:1", "language operations", "plane and (not every or i32 or f64-43)")
