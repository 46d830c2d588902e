"""Tokens per second at the sizes of the smallest GPT-2, with random weights, so that it needs only cubec.

It fails unless every device writes the same tokens in f32. Two devices may round a quantized weight differently.
"""

import argparse
import math
import sys
import time

import numpy as np
from model import GPT2, SCHEMES, Config

import cubec


def random_weights(config: Config) -> dict[str, np.ndarray]:
    """The layers outweigh the table of tokens, or the model would only repeat its last token."""
    random, weights = np.random.default_rng(0), {}
    for name, shape in config.shapes().items():
        spread = 3 / math.sqrt(shape[0]) if ".c_" in name and len(shape) == 2 else 0.1
        centre = 1 if "ln_" in name and name.endswith("weight") else 0
        weights[name] = random.random(shape, np.float32) * (2 * spread) + (centre - spread)
    return weights


def measure(model: GPT2, prompt: range, count: int) -> tuple[list[int], float]:
    tokens, times = [], []
    for token in model.generate(prompt, count):
        tokens.append(token)
        times.append(time.perf_counter())
    # The first two tokens wait for their kernels to compile.
    return tokens, (count - 2) / (times[-1] - times[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", help="default: the fastest present")
    parser.add_argument("--weights", nargs="+", choices=["f32", *SCHEMES], default=["f32"])
    parser.add_argument("--tokens", type=int, default=64, help="to write after a prompt of 8 (default: %(default)s)")
    options, config, prompt = parser.parse_args(), Config(), range(100, 108)
    if not 3 <= options.tokens <= (most := config.context - len(prompt)):
        parser.error(f"--tokens must be from 3 to {most}")
    devices = [cubec.device(name) for name in options.devices or [None]]
    weights, has_failed = random_weights(config), False
    for kind in options.weights:
        first = None
        for device in devices:
            model = GPT2(config, weights, device, None if kind == "f32" else kind)
            tokens, speed = measure(model, prompt, options.tokens)
            first = first or tokens
            same = sum(one == other for one, other in zip(first, tokens, strict=True))
            has_failed |= kind == "f32" and tokens != first
            agreement = f"{same} of {len(tokens)} tokens as on {devices[0].name}, {len(set(tokens))} distinct"
            print(f"{kind:4}{device.name:7}{speed:7.1f} tokens per second; {agreement} ({device.description})")
    if has_failed:
        sys.exit("error: the devices wrote different tokens in f32")


if __name__ == "__main__":
    try:
        main()
    except cubec.Error as error:
        sys.exit(f"error: {error}")
