import pytest
from support.devices import DEVICES

import cubec

# As a GPU, the interpreter runs a block kernel's units, and checks their barriers and instructions.
ARCHITECTURES = ["sm_90a", "sm_80", "gfx942"] if "interp" in DEVICES else []


@pytest.fixture(params=[*DEVICES, *(f"interp-{arch}" for arch in ARCHITECTURES)])
def device(request, named_device):
    name, _, arch = request.param.partition("-")
    return cubec.device(name, arch=arch) if arch else named_device(name)
