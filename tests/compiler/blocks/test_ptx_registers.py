"""The sums of wgmma in CUDA source, which no interpreter runs."""

import re

import numpy as np
import pytest
from support.devices import compiler

import cubec

SOURCE = """
    #[launch(over = out.shape(), block = (64, 64))]
    kernel fn k<T: Float>(a: &Tensor<f16>, b: &Tensor<f16>, out: &mut Tensor<T>) {
        let mut sums = Block::<f32, 64, 64>::splat(1.5);
        for k in (0..a.shape(1)).step_by(64) {
            sums += a.load::<64, 64>((POS.0, k)) @ b.load::<64, 64>((k, POS.1));
        }
        out.store(sums as T, POS);
    }
"""
NAMES = [f"sums__{at}" for at in range(32)]


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_each_sum_is_set_added_to_and_read(build, dtype):
    a = np.zeros((128, 128), "f2")
    source = build(SOURCE).k.emit("cuda:sm_90a", a, a, np.zeros((128, 128), dtype))
    assert source.count(".reg .b32 sums__<32>;") == 1
    assert '"+f"' not in source
    assert sorted(re.findall(r"mov.b32 (\w+), 0x3fc00000;", source)) == sorted(NAMES)
    assert set(re.findall(r"wgmma.mma_async\S* \{(.*?)\}", source)) == {", ".join(NAMES)}
    if dtype == "f2":
        # The instruction takes the high half first.
        pairs = re.findall(r"cvt.rn.f16x2.f32 %0, (sums\w+), (sums\w+);", source)
        assert set(pairs) == set(zip(NAMES[1::2], NAMES[::2], strict=True))
    else:
        assert set(re.findall(r"mov.b32 %0, (\w+);", source)) == set(NAMES)
    log = compiler("nvrtc").ptxas_log(source, "sm_90a")
    assert "0 bytes spill stores" in log
    assert "serialized" not in log


@pytest.mark.parametrize(
    ("m", "n", "hint", "stored", "columns"),
    [
        (64, 64, 0, "sums as f16 + out.load::<m, n>(POS)", 256),
        (64, 48, 0, "sums as f16", 255),
        (192, 256, 0, "sums as f16", 256),
        (192, 200, 384, "sums as f16", 256),
    ],
)
def test_ptxas_takes_wide_sums_and_those_rounded_one_by_one(device_as, m, n, hint, stored, columns):
    written = f"""
        #[launch(over = out.shape(), block = (m, n){f", cube_dim = {hint}" if hint else ""})]
        kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, out: &mut Tensor<f16>, comptime m: usize, comptime n: usize) {{
            let mut sums = Block::<f32, m, n>::splat(0.0);
            for k in (0..a.shape(1)).step_by(64) {{
                sums += a.load::<m, 64>((POS.0, k)) @ b.load::<64, n>((k, POS.1));
            }}
            out.store({stored}, POS);
        }}"""
    kernel = cubec.compile(written, device=device_as("sm_90a", "wgmma")).k
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 256, 256)).astype("f2")
    out = np.zeros((256, columns), "f2")
    kernel(a, b, out, m=m, n=n)
    np.testing.assert_array_equal(out, (a.astype("f4") @ b)[:, :columns])
    source = kernel.emit("cuda:sm_90a", a, b, out, m=m, n=n)
    assert "wgmma" in source and "serialized" not in compiler("nvrtc").ptxas_log(source, "sm_90a")


@pytest.mark.parametrize(("rows", "count"), [(4, 16), (8, 16), (9, 32)])
def test_sums_that_are_padding_in_every_unit_are_not_worked_on(build, rows, count):
    kernel = build("""
        #[fast_math] #[launch(over = out.shape(), block = (m, 64))]
        kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, out: &mut Tensor<f32>, comptime m: usize) {
            out.store(exp2(a.load::<m, 64>((POS.0, 0)) @ b.load::<64, 64>((0, POS.1))).row_sum(), POS);
        }
    """).k
    a = np.zeros((128, 128), "f2")
    source = kernel.emit("cuda:sm_90a", a, a, np.zeros((128, 128), "f4"), m=rows)
    assert len(re.findall(r"mov.b32 %0, \w+__\d+;", source)) == count


def test_padding_does_not_stop_rows_from_sharing_a_reciprocal(build):
    kernel = build("""
        #[launch(over = out.shape(), block = (4, 64))]
        kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, out: &mut Tensor<f32>) {
            let sums = a.load::<4, 64>((POS.0, 0)) @ b.load::<64, 64>((0, POS.1));
            out.store(sums / sums.row_sum(), POS);
        }
    """).k
    a = np.zeros((128, 128), "f2")
    # Two for each of a unit's 16 quotients.
    assert len(re.findall(r"fmaf?\(", kernel.emit("cuda:sm_90a", a, a, np.zeros((128, 128), "f4")))) == 32
