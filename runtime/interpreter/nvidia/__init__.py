"""The forms of `std::ampere`, `std::tma` and `std::hopper`. They follow the PTX ISA, not the library's native code.

    tiles, fences       shared memory by its addresses; what the asynchronous proxy can see of it
    fragments, copies   mma.sync, ldmatrix and stmatrix; cp.async
    barriers, boxes     mbarriers, named barriers and the cluster's barrier; TMA
    groups, wgmma       what four planes do together; their matrix instruction

Importing this package fills the table of forms.
"""

from cubec.runtime.interpreter.nvidia import barriers, boxes, copies, fences, fragments, groups, wgmma  # noqa: F401
