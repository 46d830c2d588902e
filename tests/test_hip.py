"""The behaviour suite on the `hip` device, with tests/hip_shim in place of hip-python and of the GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="missing driver: g++, which runs HIP on the host")


def run_suite(device, files, keywords=""):
    """In a process of its own, since this one may have loaded the real hip-python."""
    path = os.pathsep.join([str(TESTS / "hip_shim"), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "CUBEC_TEST_DEVICES": device, "PYTEST_ADDOPTS": ""}
    paths = [path for name in files.split() for path in TESTS.glob(f"test_{name}.py")]
    assert paths
    options = ["-p", "device_cases", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "-q", "--tb=short"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", keywords, *paths],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode or " passed" not in done.stdout:
        pytest.fail(done.stdout, pytrace=False)


@pytest.mark.parametrize(
    "files", ["language launch debugging views*", "arguments tensors replay hip_runtime", "operations"]
)
def test_wavefronts_of_64(files):
    run_suite("hip", files)


def test_wavefronts_of_32():
    run_suite("hip:1", "language operations", "plane and (not every or i32 or f64-43)")
