"""What `cubec bindings --set` puts in a module: syntax trees, and generated code with its launch plans."""

from __future__ import annotations

import base64
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cubec.compiler import abi, limits, pipeline
from cubec.compiler.errors import Source
from cubec.compiler.specialisation import Specialisation
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target
from cubec.runtime.api.programs import cached_parse

# Fixed, since the module may be read by an older Python than the one that wrote it.
_PROTOCOL = 5


class _Key(NamedTuple):
    program_digest: str
    fingerprint: str
    # Its features are kept apart and in order, since a set would not pickle to the same bytes in every process.
    target: Target
    features: tuple[str, ...]


@dataclass
class Embedded:
    # By the name and the text of each file.
    trees: dict[tuple[str, str], tuple[tree.Item, ...]] = field(default_factory=dict)
    variants: dict[_Key, tuple[abi.Plan, abi.Description]] = field(default_factory=dict)
    # Of each variant. They are kept apart so that people can read them.
    sources: list[str] = field(default_factory=list)

    def parse(self, source: Source) -> tuple[tree.Item, ...]:
        key = source.name, source.text
        return self.trees[key] if key in self.trees else cached_parse(source)

    def add(self, digest: str, accepted: pipeline.Accepted) -> None:
        target, features = replace(accepted.target, features=frozenset()), tuple(sorted(accepted.target.features))
        if (key := _Key(digest, accepted.specialisation.fingerprint, target, features)) not in self.variants:
            made = pipeline.generate(accepted)
            self.variants[key] = accepted.plan, made.description
            self.sources.append(made.source)

    def find(self, digest: str, target: Target, wanted: Specialisation) -> tuple[abi.Plan, pipeline.Generated] | None:
        fingerprint = wanted.fingerprint
        for (key, (plan, description)), source in zip(self.variants.items(), self.sources, strict=True):
            if (key.program_digest, key.fingerprint) == (digest, fingerprint) and _runs_on(key, target):
                # A CPU would run a GPU's schedule for blocks, but many times slower than its own.
                if (is_foreign := key.target.is_cpu != target.is_cpu) and plan.block:
                    continue
                resident = plan.resident_cubes * min(target.processors, key.target.processors) // key.target.processors
                # Nor does it gain from a GPU's variants for long launches.
                prospects = abi.Prospects() if is_foreign else plan.prospects
                fitted = replace(plan, resident_cubes=resident, prospects=prospects)
                return fitted, pipeline.Generated(source, description)
        return None

    def packed(self) -> str:
        with limits.deep_recursion():
            return base64.b64encode(zlib.compress(pickle.dumps((self.trees, self.variants), _PROTOCOL), 9)).decode()


def unpacked(packed: str, sources: Sequence[str]) -> Embedded:
    with limits.deep_recursion():
        trees, variants = pickle.loads(zlib.decompress(base64.b64decode(packed)))
    return Embedded(trees, variants, list(sources))


def _runs_on(key: _Key, actual: Target) -> bool:
    """Whether the device has all that the code was told it has. The grid is fitted at each launch."""
    assumed = key.target
    return (
        (assumed.name, assumed.arch) == (actual.name, actual.arch)
        and actual.features.issuperset(key.features)
        and assumed.min_plane_dim <= actual.min_plane_dim
        and assumed.max_plane_dim >= actual.max_plane_dim
        and assumed.max_cube_dim <= actual.max_cube_dim
        and assumed.shared_bytes <= actual.shared_bytes
        and assumed.max_buffers <= actual.max_buffers
        and assumed.has_subnormals <= actual.has_subnormals
        and assumed.rounds_division <= actual.rounds_division
    )
