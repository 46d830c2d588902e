"""What a plan asks of a device, answered for a target where there may be none."""

from dataclasses import dataclass

from cubec.compiler.targets import Target
from cubec.runtime.devices.base import Device


@Device.register
@dataclass(frozen=True)
class StandIn:
    target: Target

    @property
    def name(self) -> str:
        return self.target.arch or self.target.name

    @property
    def features(self) -> frozenset[str]:
        return self.target.features

    @property
    def processors(self) -> int:
        return self.target.processors
