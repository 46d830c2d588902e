"""The interpreter reports each misuse of NVIDIA's instructions at its line. None of these kernels may reach a GPU.

Each case is a correct kernel with one edit. The error's line is the one that has a given text, and so is a note's.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.paths import SUPPORT

import cubec

HEAD = """use std::ampere::{commit_copies, copy_async, load_matrices, mma_sync, sync_named, wait_for_copies};
use std::hopper::{self, Arrangement, commit, fence_sums, sync_cluster, wait, wgmma, wgmma_from_registers};
use std::tma::{self, Barrier, fence, fence_shared, load_box, multicast_box, store_box};
const BOX: (usize, usize) = (64, 64);
const FORM: Arrangement = Arrangement { k_major: true, swizzle: 128, column_bytes: 0 };
const ACROSS: Arrangement = Arrangement { k_major: false, swizzle: 64, column_bytes: 1024 };
#[launch(LAUNCH)] kernel fn main(x: &mut Tensor<f16>, lines: &mut Array<Line<f16, 8>>, out: &mut Array<f32>) {
shared tile: [f16; 8192]; shared bar: Barrier;
"""
ONE_CUBE, CLUSTER = "cubes = 1, cube_dim = 128", "cubes = 2, cube_dim = 128, cluster = 2"
FILL = "for i in (UNIT_POS..4096).step_by(CUBE_DIM) { tile[i] = 1.0; }"
KERNELS = {
    "load": (
        ONE_CUBE,
        """if UNIT_POS == 0 { bar.init(1); }
        sync_cube();
        if UNIT_POS == 0 {
            bar.arrive_expecting(8192);
            load_box(&mut tile[0..], x, BOX, 128, [0, 0], &mut bar);
        }
        bar.wait(0);
        out[UNIT_POS] = tile[UNIT_POS] as f32;""",
    ),
    "reload": (
        ONE_CUBE,
        f"""{FILL}
        x[0, UNIT_POS] = 2.0;
        fence();
        if UNIT_POS == 0 {{ bar.init(1); }}
        for round in 0..2u32 {{
            sync_cube();
            if UNIT_POS == 0 {{ bar.arrive_expecting(8192); load_box(&mut tile, x, BOX, 0, [0, 0], &mut bar); }}
            bar.wait(round);
            out[UNIT_POS] = tile[UNIT_POS] as f32;
        }}""",
    ),
    "refill": (
        "cubes = 1, cube_dim = 64",
        """shared free: Barrier;
        if UNIT_POS == 0 { bar.init(1); free.init(1); }
        sync_cube();
        for round in 0..2u32 {
            if UNIT_POS == 32 {
                free.wait(round ^ 1);
                bar.arrive_expecting(8192);
                load_box(&mut tile, x, BOX, 0, [0, 0], &mut bar);
            } else if UNIT_POS < 32 {
                let mut words = [0u32; 4];
                bar.wait(round);
                load_matrices(&mut words, &tile, 8 * UNIT_POS, false);
                fence_shared(); sync_plane();
                if UNIT_POS == 0 { free.arrive(); }
                out[UNIT_POS] = words[0] as f32;
            }
        }""",
    ),
    "store": (
        ONE_CUBE,
        f"""{FILL}
        fence_shared(); sync_cube();
        if UNIT_POS == 0 {{
            store_box(&tile, x, BOX, 128, [0, 0]);
            tma::commit_stores();
            tma::wait_for_tiles(0);
            tile[5] = 2.0;
            tma::wait_for_stores(0);
            out[0] = x[3, 3] as f32;
        }}""",
    ),
    "multicast": (
        CLUSTER,
        """if UNIT_POS == 0 { bar.init(2); }
        sync_cluster(); // Start.
        if ABSOLUTE_POS == 0 { multicast_box(&mut tile, x, BOX, 128, [0, 0], &mut bar, 3); }
        if UNIT_POS == 0 { bar.arrive_expecting(8192); }
        if UNIT_POS == 1 { bar.arrive_in(1 - CUBE_POS); }
        bar.wait(0);
        out[ABSOLUTE_POS] = tile[UNIT_POS] as f32;""",
    ),
    "signal": (
        CLUSTER,
        """if UNIT_POS == 0 { bar.init(1); }
        sync_cluster();
        if ABSOLUTE_POS == 0 { bar.arrive_in(1); }
        sync_cluster(); // End.""",
    ),
    "phases": (
        ONE_CUBE,
        """if UNIT_POS == 0 { bar.init(1); }
        for round in 0..3u32 {
            sync_cube();
            if UNIT_POS == 127 { bar.arrive(); }
            bar.wait(round % 2);
        }
        sync_cube(); // End.
        if UNIT_POS == 0 { bar.invalidate(); bar.init(2); }""",
    ),
    "lap": (
        ONE_CUBE,
        """if UNIT_POS == 0 { bar.init(1); bar.arrive(); }
        sync_cube();
        bar.wait(0);
        sync_cube(); // Second.
        if UNIT_POS == 127 { bar.arrive(); }""",
    ),
    "copy": (
        ONE_CUBE,
        """shared items: [Line<f16, 8>; 256];
        copy_async(&mut items, UNIT_POS, lines, UNIT_POS, true); commit_copies();
        copy_async(&mut items, 128 + UNIT_POS, lines, 128 + UNIT_POS, true);
        commit_copies(); // Second.
        wait_for_copies(1);
        lines[UNIT_POS] = items[UNIT_POS];
        wait_for_copies(0);
        sync_cube();
        out[UNIT_POS] = items[255 - UNIT_POS][0] as f32;""",
    ),
    "fragments": (
        ONE_CUBE,
        f"""{FILL}
        sync_cube();
        let (mut words, mut sums) = ([0u32; 4], [[0.0f32; 4]]);
        load_matrices(&mut words, &tile[..4096], 8 * UNIT_POS, false);
        if UNIT_POS < 64 {{ mma_sync::<f16>(&mut sums[0], words, [0, 0]); }}
        hopper::store_matrices(&mut tile[4096..], UNIT_POS * 8, words, true);
        if UNIT_POS < 64 {{ sync_named(1, 64); }}
        if UNIT_POS < 64 {{ out[UNIT_POS] = tile[4607 - UNIT_POS] as f32; }}""",
    ),
    "wgmma": (
        ONE_CUBE,
        f"""{FILL}
        fence_shared(); sync_cube();
        let (mut sums, mut words) = ([0.0f32; 32], [0u32; 4]);
        for round in 0..2 {{
            words[0] = 1;
            fence_sums(&mut sums);
            wgmma(&mut sums, &tile[16..], FORM, &tile[0..], ACROSS, true);
            wgmma_from_registers(&mut sums, words, &tile, FORM, true);
            commit();
            wait(&mut sums, 0);
            out[UNIT_POS] = sums[3];
        }}
        if UNIT_POS == 0 {{ tile[4095] = 2.0; }}""",
    ),
    "registers": (
        "cubes = 1, cube_dim = 384, resident = 1",
        """if UNIT_POS < 128 { hopper::release_registers(40); }
        else { hopper::claim_registers(232); }""",
    ),
}


def run(source, x=None):
    x = np.ones((64, 64), "f2") if x is None else x
    kernels = cubec.compile(source, device=cubec.device("interp", arch="sm_90a"))
    kernels.main(x, np.ones(2048, "f2"), np.zeros(256, "f4"))


def source_of(name):
    launch, body = KERNELS[name]
    return HEAD.replace("LAUNCH", launch) + body + "\n}"


def check_report(source, launch, old, new, message, line, note=None):
    assert source.count(old) == 1
    source = source.replace(old, new)
    with pytest.raises(cubec.KernelError, match=message) as caught:
        launch(source)
    lines = ["", *source.split("\n")]
    assert not any(span.in_library for span in [caught.value.span, *(span for _, span in caught.value.notes)])
    assert line in lines[caught.value.line]
    assert note is None or any(note in lines[span.line] for _, span in caught.value.notes)


@pytest.mark.parametrize("name", KERNELS)
def test_the_unedited_kernel_is_clean(name):
    run(source_of(name))


# The kernel, a text, what replaces it, the message, and texts from the lines of the error and of a note.
FAULTS = [
    ("load", "bar.wait(0);", "", "reads it and a TMA load writes it", "out[", "load_box"),
    ("load", "bar.wait(0);", "sync_cube();", "reads it and a TMA load writes it", "out[", "load_box"),
    ("load", "bar.wait(0);", "bar.wait(1);", "parity 1.* races with the end of phase 0", "wait"),
    ("load", "bar.wait(0);", "bar.wait(2);", "parity 2, which is neither", "wait"),
    ("load", "bar.wait(0);", "if UNIT_POS < 128 { return; }", "cube 0 may end while a TMA load", "load_box"),
    ("load", "bar.init(1);", "", "not an initialised barrier", "arrive"),
    ("load", "bar.init(1)", "bar.init(0)", "0 arrivals, and a barrier takes 1 to", "init"),
    ("load", "sync_cube();", "", "data race on shared `bar`", "wait", "init"),
    ("load", "if UNIT_POS == 0 { bar.init", "{ bar.init", "data race on shared `bar`", "init"),
    ("load", "init(1)", "init(2)", "deadlock: units 0 to 127 .* phase 0 .* lacks 1 arrival and 0 bytes", "wait"),
    ("load", "expecting(8192)", "expecting(8200)", "deadlock.* lacks 0 arrivals and 8 bytes", "wait"),
    ("load", "expecting(8192)", "expecting(4096)", "deadlock.* has got 4,096 bytes too many", "wait"),
    ("load", "expecting(8192)", "expecting(1 << 20)", "counts at most 1048575 bytes", "arrive"),
    ("load", "arrive_expecting(8192)", "arrive()", "too many bytes at shared `bar`", "load_box", "init"),
    ("load", "if UNIT_POS == 0 {\n", "if UNIT_POS < 2 {\n", "too many arrivals .*: 2 from units 0 to 1", "arrive"),
    ("load", "tile[0..]", "tile[64..]", "misaligned tile, at byte 128 of shared `tile`", "load_box"),
    ("load", "tile[0..], x, BOX, 128", "tile[32..], x, BOX, 0", "misaligned tile, at byte 64", "load_box"),
    ("load", "[0, 0]", "[4, 0]", "misaligned origin, whose innermost coordinate is 4", "load_box"),
    ("load", "tile[0..]", "tile[4608..]", "box of 8192 bytes, past the end of its tile of 7168", "load_box"),
    ("load", "tile[0..]", "tile[..4095]", "past the end of its tile of 8190", "load_box"),
    ("reload", "fence();", "fence_shared();", "TMA load reads element .* of `x` after .* no fence", "load_box", "x[0"),
    ("reload", "fence();", "if UNIT_POS != 77 { fence(); }", "shared `tile.*unit 77 .* no fence", "load_box", FILL),
    ("reload", "sync_cube();", "if round == 0 { sync_cube(); }", "a TMA load writes it and unit", "load_box", "out["),
    ("refill", "fence_shared();", "", "overwrite this tile before `load_matrices`", "load_box", "load_matrices"),
    ("store", "fence_shared();", "", "TMA store reads shared `tile.* no fence", "store_box", FILL),
    ("store", "fence_shared(); sync_cube();", "sync_cube(); if UNIT_POS == 1 { fence(); }", "no fence", "store_box"),
    ("store", "tma::wait_for_tiles(0);", "", "writes it and a TMA store reads it", "tile[5]", "store_box"),
    ("store", "wait_for_tiles(0)", "wait_for_tiles(1)", "writes it and a TMA store reads it", "tile[5]", "store_box"),
    ("store", "tma::commit_stores();", "", "writes it and a TMA store reads it", "tile[5]", "store_box"),
    ("store", "tma::wait_for_stores(0);", "", r"\(3, 3\) of `x`.* a TMA store writes it", "out[", "store_box"),
    ("store", "tma::wait_for_tiles(0);", "return;", "cube 0 may end while a TMA store still reads", "store_box"),
    ("store", "[0, 0]", "[0, -1]", r"negative coordinate, \(-1, 0\)", "store_box"),
    ("store", "store_box(&tile,", "store_box(&tile[512..],", "which is unwritten", "store_box"),
    ("multicast", "bar.wait(0);", "if CUBE_POS == 0 { bar.wait(0); }", "cube 1 reads it and a TMA", "out[", "multi"),
    ("multicast", "bar.wait(0);", "if CUBE_POS == 1 { return; } bar.wait(0);", "cube 1 may end while a TMA", "multi"),
    ("multicast", "sync_cluster(); // Start.", "sync_cube();", "`bar`: .* unit 0 of cube 1 writes", "multi"),
    ("multicast", "bar, 3)", "bar, 5)", "cubes 0b101, in a cluster of 2", "multi"),
    ("multicast", "bar, 3)", "bar, 1)", "deadlock.* of cube 1, which lacks 0 arrivals and 8,192 bytes", "wait"),
    ("multicast", "1 - CUBE_POS", "2 - CUBE_POS", "rank 2 in a cluster of 2", "arrive_in"),
    ("signal", "sync_cluster(); // End.", "", "cube 1 may end while an arrival from unit 0 of cube 0", "arrive_in"),
    ("signal", "sync_cluster(); // End.", "if CUBE_POS == 0 { sync_cluster(); }", "rest of the cluster", "CUBE_POS"),
    ("phases", "== 127", "% 64 == 0", "too many arrivals", "arrive"),
    ("phases", "sync_cube();\n", "if round == 0 { sync_cube(); }\n", "races with the end of phase 1", "wait"),
    ("phases", "round % 2", "0", "races with the end of phase 1", "wait"),
    ("lap", "sync_cube(); // Second.", "", "units 0 to 31 .* after the next phase .* and then hang", "wait", "127"),
    ("phases", "bar.invalidate();", "", "initialised again", "init(2)", "init(1)"),
    ("phases", "bar.init(2);", "bar.arrive();", "not an initialised barrier", "invalidate"),
    ("phases", "sync_cube(); // End.", "", "data race on shared `bar`", "invalidate", "wait"),
    ("copy", "wait_for_copies(1)", "wait_for_copies(2)", "an asynchronous copy writes it", "lines[", "items, UNIT_POS"),
    ("copy", "commit_copies(); // Second.", "", "an asynchronous copy writes it", "lines[", "items, UNIT_POS"),
    ("copy", "wait_for_copies(0);", "return;", "may end while an asynchronous copy writes", "128 + UNIT_POS"),
    ("copy", "wait_for_copies(0);", "", "an asynchronous copy writes it", "out[", "128 + UNIT_POS"),
    ("copy", "wait_for_copies(0)", "if UNIT_POS > 0 { wait_for_copies(0); }", "unit 127 .* asynchronous", "out["),
    ("copy", "sync_cube();", "", "unit 0 of cube 0 reads it and unit 127 of cube 0 writes it", "out[", "128 +"),
    ("copy", "lines[UNIT_POS]", "lines[UNIT_POS + 128]", "an asynchronous copy reads it", "lines[", "128 + UNIT_POS"),
    ("copy", "items, 128 +", "items, 129 +", "unit 127 .* item 256 of a tile of 256", "129"),
    ("copy", "lines, 128 +", "lines, 129 +", "unit 127 .* item 256 of `lines`, which has 256", "129"),
    ("fragments", "8 * UNIT_POS", "4 * UNIT_POS", "unit 1 .* misaligned row, at byte 8", "load_matrices"),
    ("fragments", "UNIT_POS * 8", "UNIT_POS * 8 + 1", "unit 0 .* misaligned row, at byte 8194", "store_matrices"),
    ("fragments", "8 * UNIT_POS", "64 * UNIT_POS", "unit 64 .* past its tile's end", "load_matrices"),
    ("fragments", "UNIT_POS * 8", "UNIT_POS / 2 * 8", "unit 1 .* the same row as another", "store_matrices"),
    ("fragments", "sync_cube();", "", "which is unwritten", "load_matrices"),
    ("fragments", "< 64 { mma", "< 48 { mma", "whole plane.* not by units 48 to 63", "mma_sync"),
    ("fragments", "sync_cube();", "sync_cube(); if UNIT_POS == 3 { return; }", "by unit 3", "load_m", "return"),
    ("fragments", "(&mut sums[0],", "(&mut sums[UNIT_POS / 32],", "unit 32 .* index is out of range", "mma_sync"),
    ("fragments", "cube_dim = 128", "cube_dim = 112", "in a plane of 16 units", "load_matrices"),
    ("fragments", "sync_named(1, 64)", "sync_named(1, 96)", "deadlock.* 3 planes at named barrier 1", "sync_named"),
    ("fragments", "sync_named(1, 64)", "sync_named(1, 32)", "which is unwritten", "out["),
    ("fragments", "sync_named(1,", "sync_named(16,", "names barrier 16", "sync_named"),
    ("fragments", "sync_named(1,", "sync_named(0,", "names barrier 0", "sync_named"),
    ("fragments", "< 64 { sync_", "< 32 { sync_named(1, 96); } else { sync_", "and for 96 in another", "sync_named"),
    ("wgmma", "fence_shared();", "", "a wgmma reads shared `tile.* no fence", "wgmma(", FILL),
    ("wgmma", "sync_cube();", "", "data race.* a wgmma reads it", "wgmma(", FILL),
    ("wgmma", "fence_sums(&mut sums);", "", "no `fence_sums`", "wgmma("),
    ("wgmma", "fence_sums(&mut sums);", "if round == 0 { fence_sums(&mut sums); }", "no `fence_sums`", "wgmma("),
    ("wgmma", "fence_sums(&mut sums);", "fence_sums(&mut sums); sums[31] = 1.0;", "no `fence_sums`", "wgmma("),
    ("wgmma", "fence_sums(&mut sums);", "fence_sums(&mut sums); words[1] = 1;", "`a` is written after", "_registers"),
    ("wgmma", "commit();", "commit(); words[2] = 1;", "registers that a pending wgmma reads", "commit", "_registers"),
    ("wgmma", "commit();", "sums[0] = 0.0;", "writes the sums of a pending wgmma", "sums[0]", "_registers"),
    ("wgmma", "commit();", "", "reads the sums of a pending wgmma", "out[", "_registers"),
    ("wgmma", "wait(&mut sums, 0)", "wait(&mut sums, 1)", "reads the sums of a pending wgmma", "out[", "_registers"),
    ("wgmma", "wait(&mut sums, 0)", "hopper::wait_for_batches(0)", "reads the sums of a pending wgmma", "out["),
    ("wgmma", "commit();", "commit(); sync_cube(); tile[UNIT_POS] = 0.0;", "and a wgmma reads it", "commit", "wgmma"),
    ("wgmma", "commit();", "if UNIT_POS < 96 { commit(); }", "units 0 to 95 .* for the rest of a group", "< 96"),
    ("wgmma", "commit();", "if UNIT_POS > 0 { commit(); }", "`commit` waits for a whole plane", "commit"),
    ("wgmma", "cube_dim = 128", "cube_dim = 64", "`fence_sums` for the rest of a group", "fence_sums"),
    ("wgmma", "tile[16..]", "tile[4..]", "`a` is misaligned, at byte 8", "wgmma("),
    ("wgmma", "tile[16..]", "tile[56..]", "`a` is misaligned, at byte 112", "wgmma("),
    ("wgmma", "tile[16..]", "tile[64..]", "`a` is misaligned, at byte 128", "wgmma("),
    ("wgmma", "tile[0..]", "tile[8..]", "`b` is misaligned, at byte 16", "wgmma("),
    ("wgmma", "column_bytes: 1024", "column_bytes: 1152", "columns of `b` are misaligned", "wgmma("),
    ("wgmma", "tile[16..]", "tile[4608..]", "`a` starts at byte 9216 .* past its end", "wgmma("),
    ("wgmma", "tile[16..]", "tile[512..]", r"a wgmma reads shared `tile\[4096\]`, which is unwritten", "wgmma("),
    ("wgmma", "tile[16..]", "tile[UNIT_POS / 32 * 1024..]", "different slices for `a`", "wgmma("),
    ("registers", ", resident = 1", "", "needs `resident`", "release"),
    ("registers", "(232)", "(240)", "deadlock.* for 240 registers each, and can have 224", "claim"),
    ("registers", "(40)", "(176)", "from 168 registers to 176", "release"),
    ("registers", "(232)", "(160)", "from 168 registers to 160", "claim"),
    ("registers", "< 128", "< 96", "for the rest of a group", "release", "claim"),
]  # fmt: skip


@pytest.mark.parametrize("case", FAULTS, ids=[f"{case[0]}: {case[2] or 'without ' + case[1]}" for case in FAULTS])
def test_the_fault_is_reported_at_its_line(case):
    check_report(source_of(case[0]), run, *case[1:])


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("store", "fence_shared(); sync_cube();", "sync_cube(); if UNIT_POS == 0 { fence_shared(); }"),
        ("wgmma", "fence_shared(); sync_cube();", "sync_cube(); fence_shared();"),
        ("signal", "sync_cluster(); // End.", "if CUBE_POS == 1 { bar.wait(0); }"),
        ("load", "bar.wait(0);", "if UNIT_POS == 5 { bar.wait(0); } sync_cube();"),
    ],
)
def test_other_correct_protocols_are_clean(name, old, new):
    assert old in source_of(name)
    run(source_of(name).replace(old, new))


def test_a_tensor_that_tma_cannot_describe_is_refused():
    with pytest.raises(cubec.KernelError, match="TMA cannot move `x`: a stride is not a positive multiple"):
        run(source_of("load"), np.ones((64, 68), "f2"))


def test_a_fault_inside_the_library_points_at_the_user_s_call():
    source = """use std::tma::Barrier;
        #[launch(cubes = 1, cube_dim = 32)] kernel fn main(x: &TensorMap<f32>) {
            shared tile: [f32; 64]; shared landed: Barrier;
            if UNIT_POS == 0 { x.start_load(&mut tile, (0, 0), &mut landed); }
        }"""
    kernels = cubec.compile(source, device=cubec.device("interp", arch="sm_90"))
    with pytest.raises(cubec.KernelError, match="not an initialised barrier") as caught:
        kernels.main(cubec.tensor_map(np.ones((8, 8), "f4"), (8, 8)))
    assert caught.value.line == 4 and not caught.value.span.in_library
    assert [(note, span.text[:13]) for note, span in caught.value.notes] == [
        ("found here in the library", "tma::load_box")
    ]


@pytest.mark.parametrize(
    "edit",
    [
        ("wait_for_batches(1)", "wait_for_batches(2)", "a TMA load writes it and a wgmma reads it", "_box", "wgmma"),
        ("empty[s].init(2 * CLUSTER)", "empty[s].init(CLUSTER)", "too many arrivals", "arrive", "init"),
        ("empty[s].wait((turn / STAGES % 2) as u32 ^ 1);", "", "too many arrivals", "arrive_expecting"),
        ("tma::wait_for_tiles(1);", "tma::wait_for_tiles(2);", "a TMA store reads it", "store_matrices", "store_box"),
        ("fence_shared();\n                sync_plane();", "fence_shared();", "data race", "store_box", "store_m"),
        ("    }\n    hopper::sync_cluster();\n}", "}}", "may end while an arrival", "arrive_in"),
    ],
    ids=lambda edit: edit[2],
)  # fmt: skip
def test_a_broken_matmul_is_reported(edit):
    def launch(source):
        a, b, c = np.ones((256, 256), bfloat16), np.ones((256, 256), bfloat16), np.ones((256, 256), bfloat16)
        cubec.compile(source, device=cubec.device("interp", arch="sm_90a")).specialised(a, b, c, CLUSTER=2)

    check_report((SUPPORT / "primitives/matmuls.cube").read_text(encoding="utf-8"), launch, *edit)
