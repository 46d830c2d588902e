"""Traces the scene of path_tracer.cube into out/path_tracer.png. It needs Pillow."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import cubec

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, nargs=2, default=(960, 540), metavar=("WIDTH", "HEIGHT"))
parser.add_argument("--samples", type=int, default=256, help="rays for each pixel")
options = parser.parse_args()
width, height = options.size
if min(width, height, options.samples) < 1:
    parser.error("the size and the samples must be at least 1")

kernels = cubec.load(Path(__file__).with_name("path_tracer.cube"))
device = cubec.device()
light, pixels = device.zeros((height, width, 3), "f32"), device.empty((height, width, 4), "u8")
kernels.trace(light, 0, turn=0.0)
first_rays = light.numpy().reshape(-1, 3).copy()
for sample in range(1, options.samples):
    kernels.trace(light, sample, turn=0.0)
kernels.develop(light, pixels)

path = Path("out/path_tracer.png")
path.parent.mkdir(exist_ok=True)
Image.fromarray(pixels.numpy()[..., :3]).save(path)


# The rest is a check. NumPy follows each pixel's first ray, with the same scene and the same random numbers.
def array(vector):
    return np.array([vector.x, vector.y, vector.z])


def normalized(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


centres, colours = (np.array([array(getattr(each, name)) for each in kernels.SCENE]) for name in ("centre", "colour"))
radii, glosses, glows = np.array([(each.radius, each.gloss, each.glow) for each in kernels.SCENE]).T
jitter, *rolls = cubec.ops.uniform((height * width, kernels.BOUNCES + 1, 4), seed=0).transpose(1, 2, 0)
row, column = np.divmod(np.arange(height * width), width)
tilted = (-kernels.FOCAL_LENGTH * height + 1j * (height / 2 - row - jitter[1])) * np.exp(-1j * kernels.TILT)
direction = normalized(np.stack([column + jitter[0] - width / 2, tilted.imag, tilted.real], axis=1))
origin, seen, tint = np.tile(array(kernels.EYE), (len(row), 1)), np.zeros_like(direction), np.ones_like(direction)
for roll in rolls:
    offset = centres - origin[:, None]
    along = np.einsum("psc,pc->ps", offset, direction)
    inside = along**2 - (offset**2).sum(axis=2) + radii**2
    distances = np.where((along > 0) & (inside > 0), along - np.sqrt(abs(inside)), np.inf)
    hit, distance = distances.argmin(axis=1), distances.min(axis=1, keepdims=True)
    up = np.sqrt((direction[:, 1:2] + 0.2).clip(0, 1))
    sky = array(kernels.HORIZON) * (1 - up) + array(kernels.ZENITH) * up
    seen += tint * np.where(distance < np.inf, colours[hit] * glows[hit, None], sky)
    tint *= colours[hit] * (distance < np.inf)
    origin += direction * np.nan_to_num(distance, posinf=0)
    normal, z = normalized(origin - centres[hit]), 2 * roll[0] - 1
    around = np.sqrt(1 - z**2) * np.exp(2j * np.pi * roll[1])
    mirrored = direction - 2 * normal * (direction * normal).sum(axis=1, keepdims=True)
    scattered = normalized(normal + np.stack([around.real, around.imag, z], axis=1))
    direction = np.where((roll[2] < glosses[hit])[:, None], mirrored, scattered)

# A ray that grazes a sphere can go another way for one rounding.
agreeing = np.isclose(first_rays, seen, atol=1e-2).all(axis=1).mean()
assert agreeing > 0.99, agreeing
film = 255 * (-np.expm1(-1.3 * light.numpy())) ** (1 / 2.2)
np.testing.assert_allclose(pixels.numpy()[..., :3], film, atol=0.51)
print(f"{path} was traced on {device.name}, and {agreeing:.2%} of its first rays match NumPy")
