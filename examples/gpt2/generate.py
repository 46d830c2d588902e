"""Continues a prompt with GPT-2's likeliest tokens. The text goes to stdout, and the speed to stderr."""

import argparse
import sys
import time
from pathlib import Path

from model import GPT2, SCHEMES

import cubec

try:
    from checkpoint import Checkpoint, download
    from tokenizers.decoders import DecodeStream
except ModuleNotFoundError as error:
    sys.exit(f"error: {error.name} is not installed; from the root of the repository, run: pip install -e '.[gpt2]'")

# The prompt and the step after it compile the kernels, so their tokens do not count towards the speed.
FIRST_TOKENS = 2


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to write (default: %(default)s)")
    parser.add_argument("--device", help="cuda, hip, wgpu or opencl (default: the fastest present)")
    parser.add_argument("--quantize", choices=SCHEMES, help="keep the layers in 8 or 4 bits (default: f32)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name (default: %(default)s)")
    source.add_argument("--folder", type=Path, help="holds config.json, model.safetensors and tokenizer.json")
    return parser.parse_args(words)


def run(options):
    device = cubec.device(options.device)
    checkpoint = Checkpoint(options.folder or download(options.model))
    prompt = checkpoint.tokens_of(options.prompt)
    checkpoint.config.check_request(prompt, options.tokens)
    model = GPT2(checkpoint.config, checkpoint.weights(), device, options.quantize)

    print(options.prompt, end="", flush=True)
    # A character can span several tokens, and the stream holds them back until it is whole.
    stream, times = DecodeStream(), [time.perf_counter()]
    for token in model.generate(prompt, options.tokens):
        times.append(time.perf_counter())
        if token == checkpoint.end_of_text:
            break
        print(stream.step(checkpoint.tokenizer, token) or "", end="", flush=True)
    print(flush=True)

    report = f"{len(times) - 1} tokens in {times[-1] - times[0]:.1f} s on {device.name} ({device.description})"
    if len(warm := times[FIRST_TOKENS:]) > 1:
        report += f"; {(len(warm) - 1) / (warm[-1] - warm[0]):.1f} tokens per second after the first {FIRST_TOKENS}"
    print(report, file=sys.stderr)


def main(words=None):
    try:
        run(parse(words))
    except (ValueError, cubec.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
