"""Visits the nodes of a syntax tree."""

from collections.abc import Callable, Iterator
from typing import Any

from cubec.compiler.syntax import tree


def children(node: tree.Node) -> Any:
    return tuple(each for name, each in vars(node).items() if name != "span")


def walk(root: Any, below: Callable[[tree.Node], Any] = children) -> Iterator[tree.Node]:
    """`root` is a node, or a tuple that holds some."""
    waiting = [root]
    while waiting:
        if isinstance(value := waiting.pop(), tree.Node):
            yield value
            waiting.append(below(value))
        elif isinstance(value, tuple):
            waiting += value
