"""Values for many units at once.

A scalar is an array whose one axis is the strand's units, or has length 1 if they all hold the same. A line has its
lanes before that axis. A tuple or a struct is a Python tuple, and an enum is its tag and then a tuple for each variant.
`[T; N]` is the tree of a `T` with one more leading axis on each array. A reference is a `Place`.
A block has its rows and its columns before the units' axis, which then has length 1.

Nothing changes a value once it is made. What it holds for units that are not active has no meaning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.runtime.arrays import dtypes

Array = np.ndarray[Any, np.dtype[Any]]
Value = Any


@functools.cache
def dtype_of(scalar: types.Scalar) -> np.dtype[Any]:
    return dtypes.to_numpy(types.UNSIGNED[scalar.bits] if scalar.name == "usize" else scalar)


def uniform(scalar: types.Scalar, number: Any) -> Array:
    if scalar.is_float:
        return np.array([number], np.float64).astype(dtype_of(scalar))
    return np.array([number], dtype_of(scalar))


def each_leaf(change: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same form, from the leaves that stand at the same position in all the trees."""
    if type(tree) is tuple:
        return tuple([each_leaf(change, *items) for items in zip(tree, *others, strict=True)])
    return change(tree, *others)


def choose(condition: Array, if_true: Value, if_false: Value) -> Value:
    return each_leaf(lambda a, b: a if a is b else np.where(condition, a, b), if_true, if_false)


def stack(type_: types.Type, items: Sequence[Value]) -> Value:
    """An array or a line from its items."""
    if not items:
        return repeat(zero(type_.parts[0]), 0)
    return each_leaf(lambda *leaves: np.stack(np.broadcast_arrays(*leaves)), *items)


def repeat(item: Value, count: int) -> Value:
    return each_leaf(lambda leaf: np.repeat(leaf[None], count, 0), item)


def spread(leaf: Array, units: int) -> Array:
    """With one entry for each unit, even if they all hold the same."""
    return leaf if leaf.shape[-1] == units else np.broadcast_to(leaf, (*leaf.shape[:-1], units))


def filled(block: types.Block, elements: Array) -> Array:
    """From a scalar, or a block that broadcasts to it."""
    return np.broadcast_to(elements, (*block.shape, 1))


def zero(type_: types.Type) -> Value:
    return constant(type_, types.zero_of(type_))


def variant(enum: types.Enum, number: int, payload: tuple[Value, ...]) -> Value:
    """An enum that holds a reference never changes its variant, so it has no room for the others."""
    payloads = [
        payload if at == number else None if enum.holds_reference else tuple(map(zero, each.items))
        for at, each in enumerate(enum.variants)
    ]
    return uniform(types.U32, number), *payloads


def constant(type_: types.Type, value: Any) -> Value:
    """From the form that `types.Choice` describes."""
    match type_:
        case types.Scalar():
            return uniform(type_, value)
        case types.Block():
            return filled(type_, constant(type_.element, value))
        case types.Line() | types.Array():
            return stack(type_, [constant(type_.element, item) for item in value])
        case types.Enum():
            return variant(type_, value.variant, tuple(map(constant, type_.variants[value.variant].items, value.items)))
    return tuple(map(constant, type_.parts, value))
