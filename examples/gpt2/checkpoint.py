"""Reads a GPT-2 from a folder as Hugging Face lays one out."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy
from model import Config
from tokenizers import Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
SIZES = {
    "vocabulary": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
}
# Other values would make another network, which would run here and write the wrong text.
FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def download(name: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except OSError as error:
        raise ValueError(f"cannot download {name}: {error}") from None


class Checkpoint:
    """The weights are read last and only on request, so that a mistake shows at once."""

    def __init__(self, folder: Path):
        if not folder.is_dir():
            raise ValueError(f"there is no folder {folder}")
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ValueError(f"{folder} lacks {', '.join(missing)}")
        self.folder = folder
        self.config, self.end_of_text = self._read("config.json", read_config)
        self.tokenizer = self._read("tokenizer.json", read_tokenizer)

    def tokens_of(self, prompt: str) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode, at character {error.start + 1}") from None
        return self.tokenizer.encode(prompt).ids

    def weights(self) -> dict[str, np.ndarray]:
        return self._read("model.safetensors", read_weights)

    def _read(self, name, reader):
        try:
            return reader(self.folder / name)
        # The tokenizers library has no narrower class for a damaged file.
        except Exception as error:
            raise ValueError(f"cannot use {self.folder / name}: {error}") from None


def read_config(path: Path) -> tuple[Config, int | None]:
    given = json.loads(path.read_text(encoding="utf-8"))
    for name, value in FIXED.items():
        if given.get(name, value) != value:
            raise ValueError(f"{name} is {given[name]!r}, and only {value!r} is supported")
    sizes = {ours: size(given, theirs) for ours, theirs in SIZES.items()}
    hidden = size(given, "n_inner") if given.get("n_inner") else 4 * sizes["width"]
    epsilon = float(given.get("layer_norm_epsilon", Config.epsilon))
    return Config(**sizes, hidden=hidden, epsilon=epsilon), given.get("eos_token_id")


def size(given: dict, name: str) -> int:
    if type(value := given.get(name)) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
    return value


def read_tokenizer(path: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(path))
    # A file saved after training may still cut or pad every text to one length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_weights(path: Path) -> dict[str, np.ndarray]:
    arrays = safetensors.numpy.load_file(path)
    return {name.removeprefix("transformer."): np.asarray(array, np.float32) for name, array in arrays.items()}
