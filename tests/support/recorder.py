"""A Hopper card that runs nothing, and notes what it is asked to launch."""

from contextlib import nullcontext
from dataclasses import replace
from math import prod

import pytest

from cubec.compiler.host.tracing import as_effect, call
from cubec.compiler.targets import default_target
from cubec.runtime.devices.replay import GraphDevice

BLOCK = 1 << 44


class Recorder(GraphDevice):
    """Each block starts at its own multiple of `BLOCK`."""

    processors = 132

    def __init__(self):
        target = replace(default_target("cuda", "sm_90a"), shared_bytes=227 << 10)
        super().__init__("cuda", 0, "a recorder", target, 1 << 40, 1 << 40)
        self.blocks, self.launches = 0, []

    def create(self, size):
        self.blocks += 1
        return self.blocks * BLOCK

    def load(self, generated):
        return generated

    @as_effect
    def enqueue(self, generated, grid, blocks, values, stream):
        self.launches.append((generated.description.entry, generated.source, grid, *values))

    def descriptor(self, encoding):
        return call(lambda address, *rest: address, encoding.address, encoding.extents, encoding.strides)

    def current(self):
        return nullcontext()

    def ignore(self, *arguments):
        pass

    call = clear = copy_in = copy_out = has_passed = capture_number = build_graph = ignore
    pointer_attribute = end_of_allocation = ignore

    def trace(self, call, arrays):
        """The launches, with blocks numbered as they appear among the arrays, the result and the parameters."""
        self.launches.clear()
        result = call(*arrays)
        numbers = {}

        def place(value):
            if type(value) is float:
                return pytest.approx(value, rel=2**-23)
            if type(value) is not int or not BLOCK <= value < BLOCK << 16:
                return value
            return numbers.setdefault(value // BLOCK, len(numbers)), value % BLOCK

        given = [
            (place(each.region.address), each.kind, each.shape, each.strides)
            for each in (*arrays, result)
            if hasattr(each, "region")
        ]
        return given, [tuple(map(place, launch)) for launch in self.launches]


CARD = Recorder()


def empty(*shape, dtype="bf16", skipped=0):
    return CARD.empty(skipped + prod(shape), dtype)[skipped:].reshape(shape)
