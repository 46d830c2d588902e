"""`cubec run` on structured and complex arrays and on .npz files, and the bindings of such kernels."""

import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from cubec.cli import main

SOURCE = """
    use std::complex::Complex;
    use std::vector::Vec3;
    struct Particle { at: Vec3<f32>, kind: u8 }
    const TURN: Complex = Complex::i();

    #[launch(units = out.len())]
    kernel fn k(p: &mut Array<Particle>, z: &Array<Complex>, out: &mut Array<Complex>, step: Vec3, c: Complex, n: u8) {
        p[ABSOLUTE_POS].at += step;
        p[ABSOLUTE_POS].kind += n;
        out[ABSOLUTE_POS] = z[ABSOLUTE_POS] * c;
    }
"""
Z = np.complex64([1 + 2j, 3])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUBEC_DEVICE", "interp")
    Path("k.cube").write_text(SOURCE)
    p = np.array([(1, b"one", (0, 0, 0)), (2, b"two", (1, 1, 1))], [("kind", "u1"), ("name", "S3"), ("at", "f4", 3)])
    np.save("p.npy", p)
    np.save("z.npy", Z)
    np.savez_compressed("all.npz", p=p, z=Z, step=[1.0, 2.0, 3.0], c=2 - 1j, n=4, other=Z)
    np.savez("one.npz", Z)


def run(arguments):
    return main(["run", "k.cube", "k", "out=zeros(Complex<f32>, 2)", "-o", "out", *shlex.split(arguments)])


@pytest.mark.parametrize(
    "arguments",
    [
        "all.npz",
        "all.npz 'c=(2-1E0j)'",
        "all.npz z=one.npz 'c=Complex::new(2.0, -1.0)' 'step=Vec3 { x: 1, y: 2, z: 3 }'",
        "p=p.npy z=z.npy 'step=(1, 2, 3)' c=2-1j n=4",
        "p=all.npz z=all.npz:other step=all.npz c=all.npz n=all.npz",
    ],
)
def test_run(arguments):
    assert run(arguments) == 0
    p = np.load("out/p.npy")
    assert (p["kind"].tolist(), p["name"].tolist()) == ([5, 6], [b"one", b"two"])
    assert p["at"].tolist() == [[1, 2, 3], [2, 3, 4]] and (np.load("out/out.npy") == Z * (2 - 1j)).all()


def test_zeros_of_a_struct_can_be_read_again():
    assert run("all.npz 'p=zeros(Particle, 2)'") == run("all.npz p=out/p.npy") == 0
    assert np.load("out/p.npy")["kind"].tolist() == [8, 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("all.npz z=all.npz:othr", "all.npz has no array `othr`; did you mean `other`"),
        ("one.npz", "one.npz has no array named after a parameter"),
        ("all.npz ./all.npz", "`p` is in several files"),
        ("all.npz z=bad.npz", "bad.npz is damaged or is not a .npz file"),
        ("missing.npz", "missing.npz"),
        ("all.npz p=z.npy", "`p` has no field `at`"),
    ],
)
def test_a_refusal_writes_nothing(arguments, message, capsys):
    Path("bad.npz").write_bytes(Path("all.npz").read_bytes()[:100])
    assert run(arguments) and not Path("out").exists()
    assert message in capsys.readouterr().err


def test_check_and_bindings():
    assert main(["check", "k.cube"]) == main(["bindings", "k.cube", "-o", "bound.py"]) == 0
    bound = runpy.run_path("bound.py")
    p, out = np.zeros(2, bound["Particle"].dtype), np.zeros_like(Z)
    bound["k"](p, Z, out, bound["Vec3"](1, 2, 3), bound["TURN"], 1)
    assert p.itemsize == 16 and p["at"].tolist() == [[1, 2, 3]] * 2 and (out == Z * 1j).all()
