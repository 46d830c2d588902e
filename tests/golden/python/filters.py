"""Filters for signals."""

# Written by `cubec bindings`. Edit the .cube file and run that again.
# fmt: off
# ruff: noqa
from __future__ import annotations

import typing as _typing

import numpy as _numpy

from cubec.runtime import bindings as _cubec

__all__ = ["Affine", "Edge", "Identity", "MOST_RADIUS", "Relu", "adjust", "smooth"]

_module = _cubec.load(
    __file__,
    made_by="cubec 0.1.0",
    folder=".",
    texts={
        "filters.cube": """\
//! Filters for signals.

use activations::{Activation, Identity, Relu};

/// The widest window that `smooth` takes.
const MOST_RADIUS: i32 = 16;

/// The map `gain * x + offset`.
struct Affine {
    gain: f32,
    /// Added after the gain.
    offset: f32,
}

/// What lies beyond the ends of a signal.
enum Edge {
    /// The nearest sample.
    Nearest,
    Constant(f32),
}

/// Maps each sample in place.
#[launch(units = signal.lines())]
kernel fn adjust<F: Float>(signal: &mut Array<Line<F>>, map: Affine) {
    signal[ABSOLUTE_POS] = (signal[ABSOLUTE_POS] as f32 * map.gain + map.offset) as F;
}

/// The mean of a window around each sample, through an activation.
///
/// The window holds `2 * radius + 1` samples.
#[launch(units = out.len())]
#[require(signal.len() == out.len() && radius <= MOST_RADIUS)]
kernel fn smooth<A: Activation>(
    signal: &Array<f32>,
    out: &mut Array<f32>,
    edge: Edge,
    /// How far the window reaches to each side.
    comptime radius: i32 = 1,
) {
    let (middle, last) = (ABSOLUTE_POS as i32, signal.len() as i32 - 1);
    let mut sum = 0.0;
    for at in middle - radius..=middle + radius {
        sum += match edge {
            Edge::Constant(value) if at < 0 || at > last => value,
            _ => signal[clamp(at, 0, last)],
        };
    }
    out[ABSOLUTE_POS] = A::apply(sum / (2 * radius + 1) as f32);
}
""",
        "activations.cube": """\
pub trait Activation { fn apply(x: f32) -> f32; }

pub struct Identity;
impl Activation for Identity { fn apply(x: f32) -> f32 { x } }

/// Zero for what is negative.
pub struct Relu;
impl Activation for Relu { fn apply(x: f32) -> f32 { max(x, 0.0) } }
""",
    },
)


@_module.declare("filters.cube", "Affine")
class Affine(_cubec.Value):
    """The map `gain * x + offset`."""

    gain: float
    offset: float
    """Added after the gain."""

    def __init__(self, gain: float, offset: float) -> None:
        _cubec.fill(self, gain, offset)


@_module.declare("filters.cube", "Edge", {"_0": "0"})
class Edge(_cubec.Value):
    """What lies beyond the ends of a signal."""

    def __init__(self, use_a_variant: _typing.Never, /) -> None:
        _cubec.refuse_bare(self)

    Nearest: _typing.ClassVar[Edge]
    """The nearest sample."""

    @staticmethod
    def Constant(_0: float) -> Edge:
        return _cubec.variant(Edge, "Constant", _0)


Edge.Nearest = _cubec.variant(Edge, "Nearest")


@_module.declare("activations.cube", "Identity")
class Identity(_cubec.Value):
    def __init__(self) -> None:
        _cubec.fill(self)


@_module.declare("activations.cube", "Relu")
class Relu(_cubec.Value):
    """Zero for what is negative."""

    def __init__(self) -> None:
        _cubec.fill(self)


MOST_RADIUS: _typing.Final[int] = _module.value("MOST_RADIUS")
"""The widest window that `smooth` takes."""


@_module.kernel("adjust")
def adjust(signal: _cubec.Array[_typing.Any], map: Affine, *, F: _cubec.DType = _cubec.OMITTED) -> None:
    """Maps each sample in place."""


@_module.kernel("smooth")
def smooth(
    signal: _cubec.Array[_numpy.float32],
    out: _cubec.Array[_numpy.float32],
    edge: Edge,
    radius: int = 1,
    *,
    A: type[Identity] | type[Relu],
) -> None:
    """The mean of a window around each sample, through an activation.

    The window holds `2 * radius + 1` samples.

    Args:
        radius: How far the window reaches to each side.
    """
