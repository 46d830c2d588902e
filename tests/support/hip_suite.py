"""Runs tests on the `hip` device, with tests/support/hip_shim in place of hip-python and of the GPU."""

import os
import shutil
import subprocess
import sys

import pytest
from support.paths import SUPPORT, TESTS


def run_suite(device, files, keywords=""):
    """In a process of its own, since this one may have loaded the real hip-python."""
    if not shutil.which("g++"):
        pytest.skip("missing driver: g++, which runs HIP on the host")
    path = os.pathsep.join([str(SUPPORT / "hip_shim"), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "CUBEC_TEST_DEVICES": device, "PYTEST_ADDOPTS": ""}
    paths = []
    for name in files.split():
        found = sorted(TESTS.rglob(f"test_{name}.py"))
        assert found, f"there is no test_{name}.py"
        paths += found
    options = ["-p", "device_cases", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "-q", "--tb=short"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", keywords, "-m", "not in_turn", *paths],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode or " passed" not in done.stdout:
        pytest.fail(done.stdout, pytrace=False)
