"""GPT-2 on any cubec device. It takes NumPy weights, and knows nothing of files or of text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import cubec
from cubec import ops

kernels = cubec.load(Path(__file__).with_name("kernels.cube"))

SCHEMES = {"q8": cubec.QuantScheme("q8", block=(1, 32)), "q4": cubec.QuantScheme("q4", block=(1, 32))}
# The largest buffer that every WebGPU device can bind. GPT-2's table of tokens is larger, so it is kept in parts.
PART_BYTES = 128 << 20


@dataclass(frozen=True)
class Config:
    """The defaults are those of the smallest GPT-2."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    hidden: int = 3072
    layers: int = 12
    heads: int = 12
    epsilon: float = 1e-5

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight, by its name in a checkpoint."""
        width, hidden = self.width, self.hidden
        layer = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, hidden),
            "mlp.c_proj": (hidden, width),
        }
        biased = {f"h.{at}.{name}": shape for at in range(self.layers) for name, shape in layer.items()}
        shapes = {"wte.weight": (self.vocabulary, width), "wpe.weight": (self.context, width)}
        for name, shape in (biased | {"ln_f": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes

    def check_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be shared among {self.heads} heads")
        for name, shape in self.shapes().items():
            if name not in weights:
                raise ValueError(f"the weights lack {name}")
            if weights[name].shape != shape:
                raise ValueError(f"{name} has the shape {weights[name].shape}, and the configuration needs {shape}")

    def check_request(self, prompt: Sequence[int], count: int) -> None:
        if not len(prompt):
            raise ValueError("the prompt is empty")
        if unknown := [token for token in prompt if not 0 <= token < self.vocabulary]:
            raise ValueError(f"the prompt has the token {unknown[0]}, and the model knows 0 to {self.vocabulary - 1}")
        if len(prompt) > self.context:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the model's context is {self.context}")
        # The model never reads the last token that it writes.
        room = self.context - len(prompt) + 1
        if not 1 <= count <= room:
            raise ValueError(f"after a prompt of {len(prompt)} tokens the model can write 1 to {room}, not {count}")


class Linear:
    def __init__(self, device, weights, name, scheme):
        # An output's weights lie together, which is how a matmul with one row reads them.
        by_output = device.tensor(weights[f"{name}.weight"].T)
        self.matrix = (ops.quantize(by_output, scheme) if scheme else by_output).T
        self.bias = device.tensor(weights[f"{name}.bias"])

    def __call__(self, x, out, activation=None):
        return ops.matmul(x, self.matrix, self.bias, activation, out=out)


class Norm:
    def __init__(self, device, weights, name, epsilon):
        self.settings = device.tensor(weights[f"{name}.weight"]), device.tensor(weights[f"{name}.bias"]), epsilon

    def __call__(self, x, out):
        return ops.layer_norm(x, *self.settings, out=out)


class Workspace:
    """Room for a pass over so many tokens. It is sliced here, once, since a slice costs about as much as a launch."""

    def __init__(self, device: cubec.Device, config: Config, rows: int):
        self.x, self.normed, self.attended, self.change = (device.empty((rows, config.width), "f32") for _ in range(4))
        self.projected, self.hidden = (device.empty((rows, each), "f32") for each in (3 * config.width, config.hidden))
        self.queries, self.keys, self.values = self.projected.reshape(rows, 3, config.heads, -1).transpose(1, 2, 0, 3)
        self.attended_by_head = self.attended.reshape(rows, config.heads, -1).transpose(1, 0, 2)
        self.last_x, self.last_normed = self.x[-1:], self.normed[-1:]


class Layer:
    def __init__(self, device, weights, name, epsilon, scheme):
        self.attention_norm, self.mlp_norm = (Norm(device, weights, f"{name}.ln_{at}", epsilon) for at in (1, 2))
        self.project, self.combine, self.expand, self.contract = (
            Linear(device, weights, f"{name}.{part}", scheme)
            for part in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        )

    def __call__(self, work: Workspace, cache: tuple[cubec.Tensor, ...], start: int, end: int) -> None:
        self.project(self.attention_norm(work.x, work.normed), work.projected)
        kernels.remember(work.keys, work.values, start, *cache)
        # Always the whole cache: its length in use is a plain argument, so every step launches the same kernels.
        ops.attention(work.queries, *cache, causal=True, key_length=end, out=work.attended_by_head)
        kernels.add(work.x, self.combine(work.attended, work.change))

        self.expand(self.mlp_norm(work.x, work.normed), work.hidden, "gelu_tanh")
        kernels.add(work.x, self.contract(work.hidden, work.change))


class GPT2:
    """`weights` hold f32, as `Config.shapes` lists them. `quantize` is a key of `SCHEMES`."""

    def __init__(self, config: Config, weights: Mapping[str, np.ndarray], device=None, quantize: str | None = None):
        config.check_weights(weights)
        self.config, self.device = config, (device := cubec.device(device))
        scheme = SCHEMES[quantize] if quantize else None
        self.layers = [Layer(device, weights, f"h.{at}", config.epsilon, scheme) for at in range(config.layers)]
        self.final_norm = Norm(device, weights, "ln_f", config.epsilon)
        self.places = device.tensor(weights["wpe.weight"])
        # The table also turns the last state into logits. It stays in f32, since even 8 bits change many tokens.
        table, rows = weights["wte.weight"], PART_BYTES // (4 * config.width)
        self.table = {first: device.tensor(table[first : first + rows]) for first in range(0, len(table), rows)}

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest token after the prompt, then the likeliest after that, `count` in all."""
        self.config.check_request(prompt, count)
        text, tokens = Text(self, len(prompt) + count - 1), self.device.tensor(np.array(prompt, np.int32))
        for _ in range(count):
            # The token goes on to the next step on the device. Reading it is a step's only wait.
            tokens = ops.argmax(text.append(tokens), axis=1)
            yield tokens.numpy().item()


class Text:
    """The keys and values of up to `capacity` tokens that a model has read."""

    def __init__(self, model: GPT2, capacity: int):
        config, device = model.config, model.device
        self.model, self.length = model, 0
        shape = config.heads, capacity, config.width // config.heads
        self.caches = [(device.zeros(shape, "f32"), device.zeros(shape, "f32")) for _ in model.layers]
        self.for_one_token = Workspace(device, config, 1)
        self.logits = device.empty((1, config.vocabulary), "f32")
        self.scoring = [(part.T, self.logits[:, first : first + part.shape[0]]) for first, part in model.table.items()]

    def append(self, tokens: cubec.Tensor) -> cubec.Tensor:
        """Gives the logits of the token that follows. The next call overwrites them."""
        model, start, end = self.model, self.length, self.length + len(tokens)
        work = self.for_one_token if len(tokens) == 1 else Workspace(model.device, model.config, len(tokens))
        for first, part in model.table.items():
            kernels.embed(tokens, part, first, model.places, start, work.x)
        for layer, cache in zip(model.layers, self.caches, strict=True):
            layer(work, cache, start, end)
        last = model.final_norm(work.last_x, work.last_normed)
        for matrix, logits in self.scoring:
            ops.matmul(last, matrix, out=logits)
        self.length = end
        return self.logits
