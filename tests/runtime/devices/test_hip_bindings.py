"""The HIP device against AMD's own hip-python and hiprtc, neither of which needs a GPU."""

import enum
import importlib.util
import inspect
import os
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.paths import SUPPORT

import cubec
from cubec.runtime import devices

SHIM = SUPPORT / "hip_shim"
real = pytest.importorskip("hip", reason="missing driver: hip-python")

SCRIPT = '''
import numpy as np, cubec

k = cubec.compile("""
    #[launch(units = 1000)]
    kernel fn add(a: f32, x: &Array<f32>, n: u32, y: &mut Array<f32>) {
        y.write_unchecked(ABSOLUTE_POS, a * x.read_unchecked(n));
    }
""")
gpu = cubec.device("hip:1")
print(gpu, gpu.target.arch, gpu.target.max_plane_dim, gpu.target.shared_bytes, gpu.target.max_cubes)
x, y = gpu.tensor(np.full(1000, 3, "f4")), gpu.zeros(1000, "f32")
for address, count in (y.region.address + 16, 1020), (y.region.address + 16, 1021), (16, 1):
    try:
        print(gpu.from_address(address, count, "f32"))
    except cubec.LaunchError as error:
        print(str(error).split(", ")[-1])
k.add(0.5, x, 7, y)
k.add(1.5, x, 8, y)

class Foreign:
    __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

k.add.using(stream=77)(2.5, Foreign(), 9, y)
gpu.sync()
print(x.numpy()[-1])
with gpu.record() as step:
    k.add(3.5, x, 10, gpu.zeros(1000, "f32"))
step.run(stream=78)
del step, y
try:
    gpu.empty(2**33, "u8")
except cubec.DeviceError as error:
    print(error)
'''
# Among others, in this order. Mode 2 is relaxed capture, and the last numbers of a launch are its parameters.
CALLS = """\
<cubec device hip:1: Recorder> gfx90a 64 65536 (4194303, 65535, 65535)
address of hipThreadExchangeStreamCaptureMode in 603, flags 0
allocate 4096 on 1 in mode 2
copy 4000 in, in stream 0
synchronize stream 0
set 4096 in stream 0
attribute 2 at 16
attribute 9 at 16
range at 16
attribute 13 at 4095
Tensor(shape=(1020,), dtype=f32, device='hip:1')
and its allocation ends after 4,080
or have been freed
load ELF
find add_kernel in 11
launch 12 on 1 in stream 0: 4 1 1 of 256 1 1, 0 shared, 32 bytes: 0.5 3 7 0
launch 12 on 1 in stream 0: 4 1 1 of 256 1 1, 0 shared, 32 bytes: 1.5 3 8 0
event with flags 2
record 13 in stream 0
stream 77 waits for 13, flags 0
launch 12 on 1 in stream 77: 4 1 1 of 256 1 1, 0 shared, 32 bytes: 2.5 3 9 0
record 13 in stream 77
synchronize device 1
query 13
copy 4000 out, in stream 0
3.0
stream with flags 1
capture stream 14 in mode 2
set 4096 in stream 14
launch 12 on 1 in stream 14: 4 1 1 of 256 1 1, 0 shared, 32 bytes: 3.5 3 10 0
end capture of 14
instantiate 15, flags 0
destroy graph 15
stream 78 waits for 13, flags 0
run 16 in stream 78
record 13 in stream 78
destroy executable 16
free
out of device memory while allocating 8,589,934,592 bytes
"""


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-u", "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def library_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))


@pytest.fixture
def hiprtc():
    from cubec.runtime.devices import hiprtc

    try:
        hiprtc.toolchain()
    except cubec.DeviceError as error:
        pytest.skip(f"missing driver: {error}")
    return hiprtc


def kernel(name):
    return f'extern "C" __global__ void {name}(int* out) {{ *out = 1; }}'


@pytest.mark.parametrize("part", ["hip", "hiprtc"])
def test_the_shim_has_the_real_packages_names_values_and_parameters(part, monkeypatch):
    spec = importlib.util.spec_from_file_location("shim", SHIM / "hip" / "__init__.py")
    monkeypatch.setitem(sys.modules, "shim", importlib.util.module_from_spec(spec))
    shim = importlib.import_module(f"shim.{part}")
    names = [name for name in vars(shim) if name.lower().startswith("hip")]
    assert len(names) > 8
    for name in names:
        ours, theirs = getattr(shim, name), getattr(getattr(real, part), name)
        if isinstance(ours, enum.EnumType):
            assert all(theirs[member.name] == member for member in ours), name
        elif isinstance(ours, type):
            fields = [field for field in vars(ours) if not field.startswith("_")]
            # Text is bytes in older releases, and str in newer ones.
            assert [getattr(theirs(), each) or None for each in fields] == [
                getattr(ours, each) or None for each in fields
            ]
        elif callable(ours):
            # Newer releases return what these two receive, and the device takes either form.
            ours, theirs = (list(inspect.signature(each).parameters) for each in (ours, theirs))
            assert theirs in (ours, [each for each in ours if each not in ("prop", "pfn")]), name
        else:
            assert ours == theirs, name


@pytest.mark.skipif(not shutil.which("gcc"), reason="missing driver: gcc")
def test_every_call_reaches_the_c_api_through_the_real_bindings(hiprtc, tmp_path):
    # Older releases look for HIP on the library path, and newer ones under ROCM_PATH first.
    (folder := tmp_path / "lib").mkdir()
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    for part in *rocm.glob("*"), *rocm.glob("lib/*"):
        if part.name not in ("lib", "libamdhip64.so"):
            (tmp_path / part.relative_to(rocm)).symlink_to(part)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libamdhip64.so", SHIM / "recorder.c"], check=True)
    said = python(SCRIPT, LD_LIBRARY_PATH=library_path(folder), ROCM_PATH=str(tmp_path))
    lines = iter(said.splitlines())
    for call in CALLS.splitlines():
        assert call in lines, said
    from cubec.runtime.devices import hip

    sources = "".join(each.read_text() for each in Path(hip.__file__).parent.glob("*.py") if each.stem != "cuda")
    called = {hip._RENAMED.get(name, f"hip{name[2:]}") for name in re.findall(r'"(cu[A-Z]\w+)"', sources)}
    called |= set(re.findall(r"\bhip\.(hip\w+)\(", sources)) - {"hipDeviceProp_t"}
    assert {name for name in called if f"int {name}" not in (SHIM / "recorder.c").read_text()} == set()


@pytest.mark.skipif("CUBEC_NEWEST_HIP" not in os.environ, reason="missing driver: the newest hip-python")
def test_the_same_holds_for_the_newest_hip_python():
    """`make drivers` pins the release that matches its hiprtc, and a fresh `hip` extra gets another."""
    path = os.pathsep.join(filter(None, [os.environ["CUBEC_NEWEST_HIP"], os.environ.get("PYTHONPATH")]))
    words = ["-p", "no:cacheprovider", __file__, "-k", "real_packages or real_bindings"]
    said = python(f"import hip, pytest; print(hip.__file__); pytest.main({words})", PYTHONPATH=path, PYTEST_ADDOPTS="")
    assert said.startswith(os.environ["CUBEC_NEWEST_HIP"]) and " 3 passed, " in said, said


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
@pytest.mark.parametrize("has_runtime", [False, True])
def test_without_a_card_it_is_quiet_and_says_what_to_install(has_runtime):
    folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    if has_runtime and not (folder / "libamdhip64.so").exists():
        pytest.skip("missing driver: ROCm's libamdhip64.so")
    script = """if True:
        import cubec
        try:
            cubec.device("hip")
        except cubec.DeviceError as error:
            print(error)
    """
    said = python(script, **{"LD_LIBRARY_PATH": library_path(folder)} if has_runtime else {})
    assert re.fullmatch(r"there is no hip device here \(.*\)\. Install an AMD GPU with ROCm, .*`hip` extra.*\n", said)
    assert "lists no device" in said or not has_runtime
    assert "hip" in devices.absent()


def test_hiprtc_works_beside_the_llvm_of_another_driver(hiprtc):
    # This loads every driver.
    devices.absent()
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(hiprtc.compile_source, map(kernel, ["one", "other"]), ["gfx942:xnack-", "gfx1100"])
    assert b"one.kd" in one and b"amdhsa--gfx942:xnack-" in one
    assert b"other.kd" in other and b"amdhsa--gfx1100" in other


def test_a_refusal_a_crash_or_an_interruption_does_not_harm_the_next_compile(hiprtc, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(cubec.DeviceError, match=r"(?s)refused.*unknown type name 'nonsense'"):
        hiprtc.compile_source("nonsense x;", "gfx942")
    with pytest.raises(cubec.DeviceError, match="gfx999"):
        hiprtc.compile_source(kernel("unknown"), "gfx999")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "load", interrupt)
        hiprtc.compile_source(kernel("abandoned"), "gfx942")
    assert b"wanted.kd" in hiprtc.compile_source(f'#line 7 "a.cube"\n{kernel("wanted")}', "gfx942")
