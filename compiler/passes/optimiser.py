"""The passes that make a unit kernel's checks free and its accesses wide, and which of them a target takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubec.compiler import abi, targets
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.streaming import computes_in_loops
from cubec.compiler.lower.kernel import LoweredKernel
from cubec.compiler.passes.checks import Premises, remove_checks
from cubec.compiler.passes.coarsening import coarsen
from cubec.compiler.passes.guard_loads import guard_loads
from cubec.compiler.passes.merging import merge_accesses
from cubec.compiler.passes.prospects import prospects
from cubec.compiler.passes.share_loads import share_loads
from cubec.compiler.passes.simplify import simplify
from cubec.compiler.passes.split_arrays import split_arrays
from cubec.compiler.passes.versioning import version_loops
from cubec.compiler.targets import Target

_LARGEST_KERNEL = 20_000


class Optimiser:
    def __init__(self, lowered: LoweredKernel, plan: abi.Plan, target: Target, span: Span) -> None:
        self.lowered, self.plan, self.target, self.span = lowered, plan, target, span
        statements = list(ir.walk(lowered.body))
        # A kernel that spells out instructions has been scheduled by hand, and one that reports is being debugged.
        is_native = any(isinstance(each, ir.Native) for each in statements)
        self.applies = not (is_native or lowered.sites or len(statements) > _LARGEST_KERNEL)
        conditions = plan.program[-1].inputs[: len(plan.requirements)]
        self.premises = Premises(
            conditions, list(zip(plan.counts, lowered.counts, strict=False)), lowered.inputs.values
        )
        # As `abi.Description` has it, once the stages have run.
        self.cubes_in_one = 1, 1, 1

    @property
    def prospects(self) -> abi.Prospects:
        if not self.applies or self.target.name not in targets.NAMES:
            return abi.Prospects()
        is_gpu = not self.target.is_cpu
        found = prospects(self.lowered.body, self.lowered.inputs.shapes, is_gpu and self.plan.mode != "cubes")
        return found if is_gpu else found._replace(aligned=(False,) * len(found.aligned))

    @property
    def resident(self) -> int:
        """Unless told that one resident cube will do, ptxas saves registers by running a loop's rounds in turn."""
        return int(self.applies and computes_in_loops(self.lowered.body))

    def stages(self, coarsened: bool, cube_shape: Sequence[int]) -> dict[str, Callable[[ir.Block], ir.Block]]:
        target, premises, applies = self.target, self.premises, self.applies
        return {
            "unroll": lambda body: simplify(body, unroll=True, unroll_short=applies),
            "split-arrays": split_arrays,
            "checks": lambda body: remove_checks(body, premises, coarsened) if applies else body,
            "coarsen": lambda body: self._coarsened(body, cube_shape) if coarsened else body,
            "guard-loads": lambda body: guard_loads(body) if target.name in ("cuda", "hip") else body,
            "share-loads": share_loads,
            "version-loops": lambda body: version_loops(body, premises) if applies else body,
            "merge": lambda body: (
                merge_accesses(body, target.casts_pointers) if applies and not target.is_cpu else body
            ),
        }

    def _coarsened(self, body: ir.Block, cube_shape: Sequence[int]) -> ir.Block:
        body, way = coarsen(body, self.premises, cube_shape, self.target.casts_pointers, self.span)
        if way:
            self.cubes_in_one = (1, way.units, 1) if way.axis else (way.units, 1, 1)
        return body
