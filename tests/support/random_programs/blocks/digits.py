"""Indices that split a block's positions into digits, as merged axes, stored tiles and convolutions do."""

from __future__ import annotations

from typing import NamedTuple

from .memory import Memories, Shape


class Digit(NamedTuple):
    """Its text has `m` and `k` for the positions of the rows and the columns."""

    text: str
    extent: int


class Digits:
    """The indices of one access, and the shape of a tensor for them. Unless it `may_repeat`, no two elements meet."""

    def __init__(self, choices: Memories, shape: Shape, has_i64: bool, may_repeat: bool) -> None:
        self.choices, self.shape = choices, shape
        self.type = choices.pick(["usize"] * 6 + ["i32", "i32", "u32"] + ["i64"] * has_i64)
        origin = choices.origin(shape, 2)
        self.positions = [
            f"({start.text}) as {self.type} + iota::<{sizes}>() as {self.type}"
            for start, sizes in zip(origin, (f"{shape[0]}, 1", f"1, {shape[1]}"), strict=True)
        ]
        self.ends = choices.reach(origin, shape)
        (*high, low), (*other_high, other_low) = map(self._split, (1, 0) if choices.one_in(4) else (0, 1))
        if may_repeat and other_high and choices.one_in(3):
            low = Digit(f"{low.text} + {other_high.pop().text} % 3 - 1", low.extent)
        self.digits = [*high, *other_high, low, other_low]
        if choices.one_in(2):
            at = choices.pick([-1, choices.below(len(self.digits))])
            self.digits[at] = self._guarded(self.digits[at])

    def _split(self, axis: int) -> list[Digit]:
        pick, name, size, end = self.choices.pick, "mk"[axis], self.shape[axis], self.ends[axis]
        if self.choices.one_in(3):
            return [Digit(name, end)]
        by = pick([size, size, 2 * size, 3 * size, max(size // 2, 1), 64, 32, 16, 8, 8, 24, 48, 4, 6, 5])
        forms = [(f"{name} / {by}", f"{name} % {by}")] * 2 + [
            (f"{name} / {by}", f"{name} - {name} / {by} * {by}"),
            (f"div_floor({name}, {by})", f"mod_floor({name}, {by})"),
        ]
        forms += [(f"({name} >> {by.bit_length() - 1})", f"({name} & {by - 1})")] * (by.bit_count() == 1)
        high, low = pick(forms)
        if self.type == "usize" and self.choices.one_in(4):
            high = f"select({name} > usize::MAX / 2, {name}, {high})"
        return [Digit(high, end // by + pick([0, 1, 1, 1])), Digit(low, by + pick([0, 0, 0, 0, 16, -1]))]

    def _guarded(self, digit: Digit) -> Digit:
        pick, axis = self.choices.pick, self.choices.pick([0, 1, 1])
        name, grain = "mk"[axis], pick([self.shape[axis], self.shape[axis], 16, 8, 2, 1])
        count = 1 + self.choices.below(self.ends[axis] // grain + 1)
        limit = pick([count * grain, count * grain - 1, f"(zero + {count}) * {grain}"])
        outside = pick([f"{self.type}::MAX", "-1" if self.type[0] == "i" else f"{self.type}::MAX - 8"])
        forms = [
            f"select({name} < {limit}, {digit.text}, {outside})",
            f"select({name} >= {limit}, {outside}, {digit.text})",
            f"select({name} <= {limit}, {digit.text}, {outside})",
            f"select(({limit} > {name}) & (m < {self.ends[0]}), {digit.text}, {outside})",
        ]
        return digit._replace(text=pick(forms))

    @property
    def extents(self) -> list[int]:
        return [each.extent for each in self.digits]

    def written(self, functions: dict[str, str]) -> tuple[str, str]:
        """The statements that go before the access, and its indices. Some are mapped, and add to `functions`."""
        choices, type_, indices = self.choices, self.type, []
        for digit in self.digits:
            if choices.one_in(3):
                name = choices.fresh("digit")
                body = choices.pick(_BODIES).replace("$", digit.text)
                functions[name] = f"fn {name}(m: {type_}, k: {type_}, zero: {type_}) -> {type_} {{ {body} }}\n"
                indices.append(f"map({name}, m, k, zero)")
            else:
                indices.append(digit.text)
        zero = f"{choices.argument(0)} as {type_}"
        return f"let (m, k, zero) = ({', '.join(self.positions)}, {zero});", ", ".join(indices)


# Each gives `$`.
_BODIES = (
    "$",
    "$",
    "let at = [k, $]; let mut sum = zero * 16; sum += at[1]; sum",
    "let mut at = $; if m > 5 { if k % 2 == 0 { return at; } at += 1; } else { at += 1; } at - 1",
    "let at = $; let up = 'up: { if k < 16 { if m == 3 { return at; } break 'up at + 2; } at + 2 }; up - 2",
)
