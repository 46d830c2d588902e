"""Everything that is compiled into one variant of a kernel, as opposed to passed at launch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.records import Placement
from cubec.compiler.types import Known, Type

# With 32-bit positions no buffer or grid is larger, so a negative index is out of range when read as unsigned.
NARROW_EXTENT = 2**31 - 1
# No machine holds more elements, and the bound keeps sums and small multiples of a length from overflowing.
WIDE_EXTENT = 2**56


class Alignment(IntEnum):
    """What lies at multiples of 16 bytes. Each includes those before it."""

    UNKNOWN = 0
    START = 1
    # The start of every row, in a tensor that TMA can describe.
    ROWS = 2
    # The end of every row.
    ENDS = 3


class BufferForm(NamedTuple):
    # Buffers with the same number are one parameter or binding, because they share memory.
    binding: int
    # Whether an offset from the binding's start is passed.
    has_offset: bool = False
    # Whether a tensor's innermost stride is 1.
    dense: bool = True
    # Whether a tensor has a negative stride, passed as its two's complement.
    reversed: bool = False
    alignment: int = 0
    # Only a block kernel is compiled for these two. In a `transposed` tensor, the next to last axis has the stride 1.
    transposed: bool = False
    # Rows that TMA cannot describe may still start and end at multiples of 4 or 8 bytes, which suits `cp.async`.
    row_bytes: int = 0
    # Where it holds records.
    placement: Placement | None = None
    # Of a tensor whose last axes are short and contiguous. The axis before them steps from one such item to the next.
    last_extents: tuple[int, ...] = ()
    # Whether each stride that is not compiled in is a multiple of 16 bytes.
    aligned_strides: bool = False


@dataclass(frozen=True)
class Specialisation:
    """`variants` and `buffers` follow the order in which `leaves` visits the parameters."""

    kernel: str
    # The generics and the comptime parameters.
    bindings: tuple[tuple[str, Type | Known], ...]
    # Of the parameters that are not comptime, with tensors' ranks filled in.
    parameters: tuple[Type, ...]
    # An enum that holds a reference, such as `Option<&Array<f32>>`, has its variant compiled in.
    variants: tuple[int, ...]
    buffers: tuple[BufferForm, ...]
    line_size: int = 1
    index_bits: int = 32
    # Geometry from the caller, in place of `#[launch]`.
    caller_mode: str | None = None
    cube_dim: tuple[int, int, int] | None = None
    # Whether the cubes are laid out anew to fit the device's grid. The units of a launch `over` a shape then follow
    # each other in a row, where cubes would otherwise tile the shape.
    folded: bool = False
    debug: bool = False
    line_information: bool = False
    # The caller's hint for a block kernel, in place of that of `#[launch]`.
    stages: int | None = None
    # Whether it may be started before the kernel ahead of it has ended, by CUDA's programmatic dependent launch.
    overlaps: bool = False
    # Whether a launch requires each comptime value to equal its default, if that reads the arguments. Exports do.
    requires_defaults: bool = False
    # Whether there are so many units that a thread may run several.
    coarsened: bool = False
    # As `abi.Plan` has it, where another variant's plan has given the grid.
    cube_shape: tuple[int, int, int] | None = None

    @property
    def containers(self) -> list[Type]:
        """The `Array` or `Tensor` that each buffer is."""
        passed = leaves("", types.Tuple(self.parameters), iter(self.variants))
        return [leaf.target for _, leaf in passed if isinstance(leaf, types.Reference)]

    @property
    def fingerprint(self) -> str:
        bindings = [(name, types.fingerprint(value)) for name, value in self.bindings]
        return repr({**vars(self), "bindings": bindings, "parameters": list(map(types.fingerprint, self.parameters))})


def members(type_: Type | types.Variant) -> Iterable[tuple[int | str, Type]]:
    """The fields by name, or else the items by position."""
    if isinstance(type_, types.Struct | types.Variant):
        return zip(type_.names, type_.items, strict=True)
    return enumerate(type_.parts * type_.length if isinstance(type_, types.Array | types.Line) else type_.parts)


def leaves(name: str, type_: Type, variants: Iterator[int]) -> Iterator[tuple[str, types.Scalar | types.Reference]]:
    """The scalars and buffers that a parameter is passed as, in order, with a name for each.

    An enum whose variant is not compiled in is a `u32` tag, then the fields of every variant.
    """
    match type_:
        case types.Scalar() | types.Reference(types.Buffer() | types.Tensor()):
            yield name, type_
        case types.Reference():
            yield from leaves(name, type_.target, variants)
        case types.Enum() if type_.holds_reference:
            for item in type_.variants[next(variants)].items:
                yield from leaves(name, item, variants)
        case types.Enum():
            yield f"{name}_tag", types.U32
            for variant in type_.variants:
                for part, item in members(variant):
                    yield from leaves(f"{name}_{variant.name}_{part}", item, variants)
        case types.Struct() | types.Tuple() | types.Array() | types.Line():
            for part, item in members(type_):
                yield from leaves(f"{name}_{part}", item, variants)
