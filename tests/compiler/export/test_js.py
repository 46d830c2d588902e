"""`cubec export --for js`: the module in headless Chromium, its declarations in TypeScript, and the example page."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.exported import browser
from support.exported.cases import Cases, Flat, Half, Only, Variant, documented, export
from support.paths import EXAMPLES, SUPPORT

import cubec
from cubec.cli import main
from cubec.compiler.emit.templating import render


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("js")


@pytest.fixture(scope="module")
def modules(folder):
    return export(folder, "--for", "js")


def spelled(cases, value):
    match value:
        case Only() | Half():
            return value[0]
        case Flat() | np.ndarray():
            view = value.view if isinstance(value, Flat) else value
            pool, offset = cases.locate(view)
            start = {"buffer": {"pool": pool}, "offset": (offset - cases.pools[pool][0]) // view.itemsize}
            strides = [stride // view.itemsize for stride in view.strides]
            return start | (
                {"length": view.size} if isinstance(value, Flat) else {"shape": view.shape, "strides": strides}
            )
        case Variant(payload=None):
            return value.name
        case Variant():
            payload = spelled(cases, value.payload)
            payload = payload[0] if isinstance(payload, list) and len(payload) == 1 else payload
            return payload if value.enum == "Option" else {value.name: payload}
        case dict():
            return {name: spelled(cases, item) for name, item in value.items()}
        case tuple():
            return [spelled(cases, item) for item in value]
    return value


def test_calls_in_a_browser_match_numpy(folder, modules):
    cases = Cases("js")
    calls = [[case.kernel, spelled(cases, case.arguments)] for case in cases.cases]
    (folder / "calls.json").write_text(json.dumps({"modules": modules, "pools": cases.pools, "calls": calls}))
    cases.before.tofile(folder / "arena.bin")
    shutil.copy(SUPPORT / "exported/calls.js", folder)
    (folder / "documented.js").write_text(documented("js"))
    assert main(["export", str(EXAMPLES / "saxpy/saxpy.cube"), "--for=js", "--set=F=f32", f"-o{folder}"]) == 0
    found = browser.run(folder, "calls.js")
    memory = np.zeros_like(cases.before)
    for (start, size), contents in zip(cases.pools, found["memory"], strict=True):
        memory[start : start + size] = contents[:size]
    cases.check(found["messages"], memory)
    assert found["recorded"] == [0, 111]
    assert found["documented"] == [12, 24, 36]


def test_typescript_takes_right_calls_and_refuses_wrong_ones(folder, modules):
    packages = Path(os.environ.get("CUBEC_DAWN_DIR", ""), "node_modules")
    if not (shutil.which("node") and (packages / "typescript").is_dir()):
        pytest.skip("missing driver: TypeScript (node, and the npm package `typescript` in $CUBEC_DAWN_DIR)")
    (folder / "use.ts").write_text(
        """
        import { load, upload, type Shape } from "./kernels.js";
        import { load as loadGrid } from "./grid.js";
        export async function use(device: GPUDevice) {
            const [kernels, buffer] = [await load(device), upload(device, new Float32Array(8))];
            const shape: Shape = { Moded: { mode: "Keep", flag: true } };
            kernels.saxpy(2, buffer, { buffer, offset: 4 }, device.createCommandEncoder());
            kernels.scalars(shape, null, [1, [2, 3]], 4, buffer);
            kernels.gather({ source: buffer, layout: { rows: 1, columns: 2, first: 0 } }, { buffer, shape: [1, 2] });
            kernels.then_({ int: 1, EOF: 2, größe: 3, __proto__: 4 }, 5, buffer);
            (await loadGrid(device)).locate(buffer, [1, 2]);
            // @ts-expect-error
            kernels.saxpy(buffer, buffer);
            // @ts-expect-error
            kernels.scalars({ Moded: { mode: "Drop", flag: true } }, null, [1, [2, 3]], 4, buffer);
            // @ts-expect-error
            kernels.copy({ buffer, shape: [8] }, { buffer, shape: [2, 4] });
        }
        """,
        encoding="utf-8",
    )
    options = "--strict --noEmit --skipDefaultLibCheck --target es2022 --module es2022 --moduleResolution bundler"
    command = ["node", packages / "typescript/bin/tsc", *options.split(), packages / "@webgpu/types/dist/index.d.ts"]
    done = subprocess.run([*command, "use.ts"], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("node"), reason="missing driver: node, which runs exported JavaScript")
@pytest.mark.parametrize(
    ("name", "dtype"),
    {
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    }.items(),
)
def test_every_narrow_float_and_every_tie_converts_as_in_numpy(name, dtype):
    unsigned = f"u{np.dtype(dtype).itemsize}"
    with np.errstate(invalid="ignore"):
        values = np.arange(np.iinfo(unsigned).max + 1).astype(unsigned).view(dtype).astype("f8")
    finite = np.unique(values[np.isfinite(values)])
    ties = ((finite[1:] + finite[:-1]) / 2).astype("f4")
    probes = np.concatenate([finite.astype("f4"), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    script = f"""
        {render("js/arithmetic.j2")}
        const decoded = Array.from({{ length: {values.size} }}, (_, bits) => decode(BigInt(bits), "{name}"));
        const encoded = {probes.tolist()}.map((value) => Number(encode(value, "{name}")));
        process.stdout.write(new Uint8Array(Float64Array.from([...decoded, ...encoded]).buffer));
    """
    found = np.frombuffer(subprocess.run(["node"], input=script.encode(), stdout=subprocess.PIPE, check=True).stdout)
    np.testing.assert_array_equal(found[: values.size], values)
    np.testing.assert_array_equal(found[values.size :], probes.astype(dtype).view(unsigned))


def test_the_example_pages_animate(tmp_path):
    for name in "browser", "path_tracer":
        shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns("kernels"))
    subprocess.run(["make", f"CUBEC={sys.executable} -m cubec"], cwd=tmp_path / "browser", check=True)
    (tmp_path / "browser/watch.js").write_text(
        """
        async function watch(src, height) {
            const frame = document.createElement("iframe");
            Object.assign(frame, { src, width: 128, height });
            await new Promise((resolve) => document.body.append(Object.assign(frame, { onload: resolve })));
            const [status, canvas] = ["#status", "canvas"].map((each) => frame.contentDocument.querySelector(each));
            const pictures = [];
            while (pictures.length < 2) {
                await new Promise((resolve) => new MutationObserver(resolve).observe(status, { childList: true }));
                if (!/^(Step|Sample) /.test(status.textContent)) throw new Error(status.textContent);
                // A WebGPU canvas can be read only in the frame that draws it.
                await new Promise((resolve) => frame.contentWindow.requestAnimationFrame(resolve));
                const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
                copy.drawImage(canvas, 0, 0);
                pictures.push([...copy.getImageData(0, 0, canvas.width, canvas.height).data]);
            }
            frame.remove();
            return { pictures, rows: canvas.height, status: status.textContent };
        }
        export default async () => [await watch("index.html", 340), await watch("tracer.html", 160)];
        """
    )
    coral, tracer = browser.run(tmp_path / "browser", "watch.js")
    for page in coral, tracer:
        first, second = np.reshape(page["pictures"], (2, -1, 4))
        assert len(np.unique(second, axis=0)) > 100
        assert (first != second).any()
    # The status is that of the frame before the picture, and a frame adds two samples.
    shown = np.reshape(tracer["pictures"][1], (tracer["rows"], -1, 4))
    kernels = cubec.load(EXAMPLES / "path_tracer/path_tracer.cube", device="interp")
    light, pixels = np.zeros((*shown.shape[:2], 3), "f4"), np.zeros(shown.shape, "u1")
    for sample in range(int(tracer["status"].split()[1]) + 2):
        kernels.trace(light, sample, 0.0)
    kernels.develop(light, pixels)
    assert (abs(shown - pixels) <= 1).mean() > 0.99


def test_launches_share_their_buffers_and_bind_groups(tmp_path):
    packages = os.environ.get("CUBEC_DAWN_DIR", "")
    if not (shutil.which("node") and Path(packages, "node_modules/webgpu").is_dir()):
        pytest.skip("missing driver: Dawn (node, and the npm package `webgpu` in $CUBEC_DAWN_DIR)")
    assert main(["export", str(EXAMPLES / "saxpy/saxpy.cube"), "--for=js", "--set=F=f32", f"-o{tmp_path}"]) == 0
    module, results = (tmp_path / "saxpy.js").rename(tmp_path / "saxpy.mjs"), tmp_path / "results.json"
    subprocess.run(["node", "--expose-gc", SUPPORT / "exported/sharing.mjs", packages, module, results], check=True)
    found = json.loads(results.read_bytes())
    assert found["error"] == ""
    # Each is a count of buffers and one of bind groups.
    assert found["immediate"]["made"] == [0, 1]
    assert found["repeated"]["made"] == [1, 1]
    assert found["total"] == [sum(range(2000)) + 500 * sum(range(4))] * 4
    assert found["recorded"]["made"] == [2, 3]
    # The second encoder is never submitted, and the others only after a million more launches.
    assert found["places"] == [0 if at % 3 == 1 else at + 1 for at in range(3000)]
    assert found["dropped"] == {"made": [977, 978], "alive": [1, 1]}
    # Here nothing asks for a collection, so the launcher must have given cause for one.
    assert found["mostUncollected"] < 977 // 2
    assert found["temporary"] == {"made": [100, 100], "alive": [0, 0]}
