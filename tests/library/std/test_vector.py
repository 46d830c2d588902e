"""`std::vector` and `std::complex` against NumPy."""

import numpy as np
import pytest

import cubec
from cubec.runtime.launch.launcher import Launcher

COUNT = 64


def unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def times(m, v):
    return np.einsum("nij,nj->ni", m, v)


def rotation(q):
    """By Rodrigues's formula."""
    angle = 2 * np.arctan2(np.linalg.norm(q[:, :3], axis=1), q[:, 3])[:, None, None]
    across = np.cross(np.eye(3), unit(q[:, :3])[:, None])
    return np.eye(3) + np.sin(angle) * across + (1 - np.cos(angle)) * across @ across


def product(p, q):
    (a, s), (b, t) = (p[:, :3], p[:, 3:]), (q[:, :3], q[:, 3:])
    return np.hstack([s * b + t * a + np.cross(a, b), s * t - (a * b).sum(1, keepdims=True)])


def check(build, imports, given, cases, tolerance):
    """One kernel reads a struct of `given`, and writes a struct with a field for each case."""
    module = build(f"""{imports}
        struct Given {{ {", ".join(f"{name}: {type_}" for name, (type_, _) in given.items())} }}
        struct Found {{ {", ".join(f"f{at}: {case[0]}" for at, case in enumerate(cases))} }}
        #[launch(units = found.len())]
        kernel fn k(given: &Array<Given>, found: &mut Array<Found>) {{
            let Given {{ {", ".join(given)} }} = given[ABSOLUTE_POS];
            found[ABSOLUTE_POS] = Found {{ {", ".join(f"f{at}: {case[1]}" for at, case in enumerate(cases))} }};
        }}""")
    count = len(next(iter(given.values()))[1])
    inputs, found = np.zeros(count, module.Given.dtype), np.zeros(count, module.Found.dtype)
    for name, (_, values) in given.items():
        inputs[name] = values
    module.k(inputs, found)
    for at, (_, text, want) in enumerate(cases):
        got = found[f"f{at}"]
        np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), err_msg=text, **tolerance)


def test_vectors_matrices_and_quaternions(build):
    random = np.random.default_rng(0)
    a, b, c, d, s = (
        random.uniform(0.5, 2, (COUNT, *n)) * random.choice([-1, 1], (COUNT, *n)) for n in [[3], [3], [4], [2], []]
    )
    m, n = (random.standard_normal((COUNT, size, size)) / 2 + 3 * np.eye(size) for size in (3, 4))
    p, q = unit(random.standard_normal((2, COUNT, 4)))
    t, point, dot = s[:, None], times(n, np.hstack([a, np.ones((COUNT, 1))])), (a * unit(b)).sum(1, keepdims=True)
    nearer = q * np.sign((p * q).sum(1, keepdims=True))
    given = {"a": ("Vec3", a), "b": ("Vec3", b), "c": ("Vec4", c), "d": ("Vec2", d), "s": ("f32", s)}
    given |= {"m": ("Mat3", m), "n": ("Mat4", n), "p": ("Quat", p), "q": ("Quat", q)}
    cases = [
        ("Vec3", "-a + b * s - 2.0 * a / b + 1.0 / a - b / s + Vec3::zero()", -a + b * t - 2 * a / b + 1 / a - b / t),
        (
            "Vec3",
            "{ let mut v = a; v += b; v *= b; v -= a; v /= a; v *= s; v /= 2.0; v }",
            ((a + b) * b - a) / a * t / 2,
        ),
        ("Vec3", "a.cross(b).normalized() + Vec3::zero().normalized()", unit(np.cross(a, b))),
        ("Vec3", "a.lerp(b, s).reflect(b.normalized())", a * (1 - t) - b * t - 2 * dot * (1 - t) * unit(b)),
        ("Vec4", "c.abs().sqrt().clamp(Vec4::splat(0.8), Vec4::splat(1.2))", np.sqrt(abs(c)).clip(0.8, 1.2)),
        ("Vec4", "c.floor() + 4.0 * c.ceil() + 16.0 * c.round()", np.floor(c) + 4 * np.ceil(c) + 16 * c.round()),
        ("Vec2<i32>", "d.cast::<i32>() * 3 - Vec2::new(1, 2)", d.astype(int) * 3 - [1, 2]),
        ("f32", "c.length() + a.distance(b)", np.linalg.norm(c, axis=1) + np.linalg.norm(a - b, axis=1)),
        ("f32", "c.product() + d.min_element() - a.max_element()", c.prod(1) + d.min(1) - a.max(1)),
        ("f32", "d.cross(a.xy()) + d.dot(c.xy())", d[:, 0] * a[:, 1] - d[:, 1] * a[:, 0] + (d * c[:, :2]).sum(1)),
        ("Vec3", "m * a + b * m", times(m, a) + times(m.transpose(0, 2, 1), b)),
        ("Mat3", "m * a.outer(b) - m.inverse() / s", m @ (a[:, :, None] * b[:, None]) - np.linalg.inv(m) / t[:, None]),
        ("Mat4", "n * c.outer(c) + 2.0 * n.inverse()", n @ (c[:, :, None] * c[:, None]) + 2 * np.linalg.inv(n)),
        (
            "[[f32; 4]; 4]",
            "(Mat4::from_array(n.to_array()).transposed() - Mat4::identity()).to_array()",
            n.transpose(0, 2, 1) - np.eye(4),
        ),
        ("Vec2", "Vec2::new(m.determinant(), n.determinant())", np.stack([np.linalg.det(m), np.linalg.det(n)], 1)),
        ("f32", "m.trace() - n.trace()", np.einsum("nii", m) - np.einsum("nii", n)),
        ("Vec3", "Mat4::affine(m, b).transform_point(a)", times(m, a) + b),
        ("Vec3", "n.project_point(a) * (n * a.extend(1.0)).w", point[:, :3]),
        ("Quat", "p * q - (q * s).inverse()", product(p, q) - q * [-1, -1, -1, 1] / t),
        ("Vec3", "p * a", times(rotation(p), a)),
        ("Mat3", "Quat::from_mat3(p.to_mat3()).to_mat3()", rotation(p)),
        ("Quat", "Quat::from_axis_angle(a.normalized(), s)", np.hstack([unit(a) * np.sin(t / 2), np.cos(t / 2)])),
        ("Quat", "p.slerp(q, 0.5) + p.slerp(p, 0.3)", unit(p + nearer) + p),
    ]
    check(build, "use std::vector::*;", given, cases, {"rtol": 1e-4, "atol": 2e-5})


def test_complex_numbers(build):
    random = np.random.default_rng(0)
    z, w = (random.uniform(-3, 3, (2, COUNT)) + 1j * random.uniform(-3, 3, (2, COUNT))).astype("c8").astype("c16")
    z[:4] = -4, complex(-4, -0.0), 2, 1 + 2**-12 * 1j
    far = (z * 10.0 ** random.choice([-30, 30], COUNT)).astype("c8").astype("c16")
    cases = [
        ("z * w", z * w),
        ("far / (far * w)", 1 / w),
        ("1.0 + 2.0 * (3.0 - z) / 4.0 - 5.0 + 6.0 / -w", 1 + 2 * (3 - z) / 4 - 5 + 6 / -w),
        ("{ let mut v = z; v += w; v *= w; v -= 1.0; v /= z; v *= 2.0; v -= w; v }", ((z + w) * w - 1) / z * 2 - w),
        ("Complex::from_polar(far.abs(), far.arg()).conj()", far.conj()),
        ("far.sqrt()", np.sqrt(far)),
        ("Complex::new(z.log().re, 0.0)", np.log(abs(z))),
        ("z.powi(-3)", z**-3),
        ("Complex::new((z * 1e30).powi(-2).abs(), 1.0)", 0 * z + 1j),
        ("z.powf(0.7)", z**0.7),
        ("z.pow(w)", z**w),
        ("(z * 40.0).tanh()", np.tanh((z * 40).astype("c8"))),
        *(
            (f"z.{name}()", getattr(np, name)(z))
            for name in ("exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh")
        ),
    ]
    given = {"z": ("Complex", z), "w": ("Complex", w), "far": ("Complex", far)}
    check(build, "use std::complex::Complex;", given, [("Complex", *case) for case in cases], {"rtol": 2e-5})


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_arguments_are_sequences_or_arrays_and_a_literal_takes_their_type(dtype):
    k = cubec.compile(
        """use std::vector::{Mat3, Vec3};
        #[launch(units = 1)]
        kernel fn k<F: Float>(out: &mut Array<Vec3<F>>, m: Mat3<F>, v: Vec3<F>) { out[0] = 0.1 * (m * v); }""",
        device="interp",
    )
    m, out = np.arange(9, dtype=dtype).reshape(3, 3), np.zeros((1, 3), dtype)
    for given in m, m.tolist(), np.asfortranarray(m), m.ravel(), m.astype("i8"), k.Mat3(*m):
        for v in (1, 2.5, 0), np.float32([1, 2.5, 0]), k.Vec3(x=1, y=2.5, z=0):
            out[:] = 0
            k.k(out, given, v)
            assert (out[0] == m.dtype.type(0.1) * (m @ [1, 2.5, 0]).astype(dtype)).all()
    with pytest.raises(cubec.LaunchError, match=r"`v` must be `Vec3<f\d\d>`, not a sequence of 2"):
        k.k(out, m, (1, 2))


def test_a_matrix_from_numpy_is_read_by_the_traced_launch(fast_device, build, monkeypatch):
    k = build(
        "use std::vector::Mat3; #[launch(units = 1)] kernel fn k(out: &mut Array<Mat3>, m: Mat3) { out[0] = m; }"
    ).k
    m, out = np.arange(9.0).reshape(3, 3), np.zeros((1, 3, 3), "f4")
    k(out, m)
    monkeypatch.setattr(Launcher, "plan", None)
    k(out, m.T + 1)
    assert (out[0] == m.T + 1).all()
