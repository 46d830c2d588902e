"""A block kernel with its arguments, and how its results are compared."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cubec

from ..compare import Results
from ..tree import Node, indented


class Laid(NamedTuple):
    """An array within a larger one, in elements. The rest holds NaN or a large number, which must stay unused."""

    storage: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, storage: np.ndarray) -> np.ndarray:
        strides = [stride * storage.itemsize for stride in self.strides]
        return np.ndarray(self.shape, storage.dtype, storage, self.offset * storage.itemsize, strides)


@dataclass
class BlockKernel:
    """The kernel is `main`. Shrinking may take parameters from it."""

    tree: Node
    storages: dict[str, np.ndarray]
    arrays: dict[str, Laid]
    scalars: dict[str, int]
    pieces = ()

    @property
    def source(self) -> str:
        source = indented(str(self.tree))
        passed = [f"// {name} = {value}\n" for name, value in self.scalars.items() if f"{name}:" in source]
        for name, (storage, shape, strides, offset) in self.arrays.items():
            if f"{name}:" in source:
                passed.append(f"// {name}: shape {shape}, strides {strides}, from {storage}[{offset}]\n")
        return "".join(passed) + source

    def run(self, module: cubec.Module, device: cubec.Device) -> Results:
        """Gives all the storage, so that a stray write shows."""
        names = set(re.findall(r"(\w+): ", str(self.tree)))
        arrays = {name: laid for name, laid in self.arrays.items() if name in names}
        held = {laid.storage: device.tensor(self.storages[laid.storage]) for laid in arrays.values()}
        views = {name: cubec.Tensor(held[laid.storage].region.arranged(*laid[1:])) for name, laid in arrays.items()}
        module.main.using(device=device)(**views, **{name: self.scalars[name] for name in names & set(self.scalars)})
        return {name: tensor.numpy() for name, tensor in held.items()}

    def difference(self, expected: Results, actual: Results, device: cubec.Device) -> str | None:
        """The sign of a zero depends on the order of a sum, so it does not count."""
        for storage, wanted in expected.items():
            found = actual[storage]
            wrong = (found != wanted) & ((found == found) | (wanted == wanted))
            for name, laid in self.arrays.items():
                if laid.storage == storage and len(inside := np.argwhere(laid.of(wrong))):
                    at, last = inside[[0, -1]].tolist()
                    values = f"{laid.of(found)[tuple(at)]}, not {laid.of(wanted)[tuple(at)]}"
                    return f"{name}{at} is {values}; {len(inside)} are wrong, up to {last}"
            if wrong.any():
                return f"{wrong.sum()} elements of no array were written, from {storage}[{wrong.argmax()}]"
        return None

    def inconsistency(self, expected: Results) -> None:
        """It computes nothing twice."""

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        described = [{name: each.dtype.name for name, each in self.storages.items()}, self.arrays, self.scalars]
        (folder / "main.cube").write_text(self.source, encoding="utf-8")
        (folder / "blocks.json").write_text(json.dumps(described), encoding="utf-8")
        np.savez(folder / "arrays.npz", **{name: each.view("u1") for name, each in self.storages.items()})

    @classmethod
    def load(cls, folder: Path) -> BlockKernel:
        dtypes, arrays, scalars = json.loads((folder / "blocks.json").read_text(encoding="utf-8"))
        with np.load(folder / "arrays.npz") as saved:
            storages = {name: bits.view(dtypes[name]) for name, bits in saved.items()}
        laid = {name: Laid(of, tuple(shape), tuple(strides), at) for name, (of, shape, strides, at) in arrays.items()}
        source = re.sub(r"(?m)^//.*\n", "", (folder / "main.cube").read_text(encoding="utf-8"))
        return cls(Node([source]), storages, laid, scalars)
