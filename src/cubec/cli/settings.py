"""`--set`: what a launch would have said about a kernel, said on the command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cubec.cli import files, parsing
from cubec.cli.failure import UsageError
from cubec.compiler import limits, pipeline, types
from cubec.compiler.bindings.signatures import tile_parameters
from cubec.compiler.check import declared, expressions, impls, kernels
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.context import Checker, Scope
from cubec.compiler.check.inference import is_unbound
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.errors import (
    CompileError,
    Error,
    LaunchError,
    LocatedError,
    Span,
    UnsupportedError,
    advice_for,
    did_you_mean,
)
from cubec.compiler.export.tiles import Stated
from cubec.compiler.host import buffers
from cubec.compiler.host.arrays import Buffer
from cubec.compiler.samples.arguments import NoSampleError, Samples
from cubec.compiler.samples.picks import Picks
from cubec.compiler.samples.search import Search, neighbours
from cubec.compiler.specialisation import Alignment, BufferForm, Specialisation
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target, default_target
from cubec.runtime.arguments.signature import Matcher, Signature
from cubec.runtime.arguments.tile.exemplars import Exemplars, Storage
from cubec.runtime.arguments.tile.operand import Operand
from cubec.runtime.arguments.tile.written import Steps, WrittenPlan, load
from cubec.runtime.arguments.values import parts_of
from cubec.runtime.arrays.memory import Region


class Settings:
    def __init__(self, words: Sequence[str], line_size: int | None, is_for_export: bool = False) -> None:
        self.given, self.line_size, self.is_for_export = parsing.by_name(words), line_size, is_for_export
        self.plans: Sequence[WrittenPlan] = ()
        # Every name that some kernel could have taken.
        self._asked: set[str] = set()
        # The names and values that have been read.
        self.read: set[tuple[str, str]] = set()

    def get(self, name: str) -> str | None:
        self._asked.add(name)
        if name in self.given:
            self.read.add((name, self.given[name]))
        return self.given.get(name)

    def choice(self, name: str, options: Sequence[str]) -> str | None:
        text = self.get(name)
        if text is not None and text not in options:
            raise UsageError(f"`{name}` must be {' or '.join(f'`{each}`' for each in options)}, not `{text}`")
        return text

    def flag(self, name: str) -> bool:
        return self.choice(name, ("true", "false")) == "true"

    def alignment(self, array: str) -> Alignment:
        text = self.choice(f"{array}.alignment", [each.name.lower() for each in reversed(Alignment)])
        return Alignment[(text or "ends").upper()]

    def refuse_unused(self) -> None:
        for name in self.given:
            if name not in self._asked:
                raise UsageError(f"there is no `{name}` to set; {advice_for(name, sorted(self._asked), 'there is')}")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kernel", action="append", metavar="NAME", help="only this kernel; may be repeated")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="see above; more may follow")
    add("--arch", help="for cuda (default sm_80) or hip (default gfx942)")
    add_plan(parser)


def add_plan(parser: argparse.ArgumentParser) -> None:
    meaning = "how tiles are cut and bound; may be repeated, and a kernel takes the first that names all its tiles"
    parser.add_argument("--plan", action="append", default=[], type=Path, metavar="FILE.toml", help=meaning)


def plans_for(program: Program, names: Sequence[str], paths: Sequence[Path]) -> list[WrittenPlan]:
    if paths and not any(tile_parameters(program, program.kernels[name]) for name in names):
        raise UsageError(f"--plan is for a kernel that takes a `Tile`, and there is none in {', '.join(names)}")
    return list(map(load, paths))


def plan_of(kernel: str, tiles: Sequence[str], plans: Sequence[WrittenPlan]) -> WrittenPlan | None:
    """None for a kernel that takes no tile."""
    if not tiles:
        return None
    if not plans:
        raise UsageError(f"`{kernel}` takes the tile `{tiles[0]}`; say how that is cut and bound with --plan FILE.toml")
    plan = min(plans, key=lambda each: len(each.lacking(tiles)))
    try:
        for name in tiles:
            plan.steps(name)
    except LaunchError as error:
        raise UsageError(f"in `{kernel}`, {error}") from None
    return plan


def named_target(name: str, arch: str | None = None) -> Target:
    try:
        return default_target(name, arch)
    except UnsupportedError as error:
        raise UsageError(str(error)) from None


def accept_chosen(options: argparse.Namespace, target: Target) -> tuple[Program, dict[str, list[Stated]]]:
    """The file, and those of its kernels that the options choose, each as `alternatives` gives it."""
    stated = Settings(options.set, options.line_size, is_for_export=options.command == "export")
    program = files.load(options.file)
    if not (names := files.kernel_names(program, options.kernel)):
        raise Error(f"{options.file} has no `kernel fn` to {options.command}")
    stated.plans = plans_for(program, names, options.plan)
    accepted = {name: alternatives(program, name, target, stated) for name in names}
    stated.refuse_unused()
    return program, accepted


def alternatives(program: Program, name: str, target: Target, settings: Settings) -> list[Stated]:
    """The kernel as the settings describe it. An export also gets one whose tiles assume less, if that compiles."""
    found = [accept(program, name, target, settings)]
    if settings.is_for_export and found[0].tiles:
        with suppress(LocatedError, LaunchError):
            found.append(accept(program, name, target, settings, is_general=True))
    return found


def _exemplars(plan: WrittenPlan, tiles: list[str], target: Target, settings: Settings, is_general: bool) -> Exemplars:
    def storage(name: str, steps: Steps) -> Storage:
        ranks = [str(steps.rank - dropped) for dropped in range(len(steps.batches) + 1)]
        rank = int(settings.choice(f"{name}.rank", ranks) or steps.rank)
        if steps.tiled:
            return Storage(rank, alignment=settings.alignment(name))
        is_transposed, is_strided = (settings.flag(f"{name}.{each}") for each in ("transposed", "strided"))
        return Storage(rank, is_transposed, not is_strided, settings.alignment(name))

    arrays = {name: storage(name, plan.steps(name)) for name in tiles if name not in plan.unbound}
    given = {axis: text for axis in plan.dynamic if (text := settings.get(f"space.{axis}"))}
    sizes = {axis: _number(f"space.{axis}", text) for axis, text in given.items()}
    return Exemplars(plan, target, arrays, sizes, is_general)


def accept(program: Program, name: str, target: Target, settings: Settings, is_general: bool = False) -> Stated:
    """The kernel as the settings describe it. A tensor's rank need not be set where only one fits its use."""
    kernel = program.kernels[name]
    launch, tiles = kernels.launch_of(kernel), tile_parameters(program, kernel)
    if (tiles or (launch and launch.block)) and (count := settings.get("TARGET.processors")):
        target = replace(target, processors=_number("TARGET.processors", count))
    plan = plan_of(name, tiles, settings.plans)
    exemplars = _exemplars(plan, tiles, target, settings, is_general) if plan else None

    def attempt(picks: Picks) -> pipeline.Accepted:
        try:
            wanted = _Stated(TypeChecker(program, target), kernel, settings, picks, exemplars).specialisation(name)
        except NoSampleError as error:
            raise (error if error.help else UsageError(error.message)) from None
        return pipeline.accept(program, target, wanted)

    search = Search(kernel, attempt)
    found = search.best({})
    if found.error:
        raise found.error
    for other in map(search.outcome, neighbours(found, {})):
        if other.error is None and other is not found:
            open_ = [each for each in found.questions if found.picked.get(each, 0) != other.picked.get(each, 0)]
            advice = " ".join(f"--set {each}={found.questions[each].shown}" for each in open_)
            raise UsageError(f"`{name}` takes tensors of more than one rank; choose, as in {advice}")
    assert isinstance(found.result, pipeline.Accepted)
    return Stated(found.result, exemplars)


class _Stated(Samples):
    def __init__(
        self, checker: Checker, kernel: Definition, settings: Settings, picks: Picks, exemplars: Exemplars | None
    ) -> None:
        super().__init__(checker, kernel, picks)
        self.settings, self.exemplars = settings, exemplars
        self.operands: dict[str, Operand] = {}

    def specialisation(self, kernel: str) -> Specialisation:
        wanted = super().specialisation(kernel)
        index_bits = 64 if self.settings.choice("usize", ("u32", "u64")) == "u64" else 32
        # The widest line that a layout allows depends on its fields, which are not known here.
        has_layout = any(types.is_std(part, "Layered") for type_ in wanted.parameters for part in type_.walk())
        items = [each.parts[0] for each in wanted.containers]
        widest = 1 if has_layout else buffers.fullest_line(items, self.checker.target)
        line_size = self.settings.line_size or widest
        wanted = replace(wanted, line_size=line_size, index_bits=index_bits)
        return self._with_geometry(replace(wanted, requires_defaults=self.settings.is_for_export))

    def type_argument(self, name: str, bounds: Sequence[tree.Path], scope: Scope, span: Span) -> types.Type:
        traits = [impls.resolve_trait(self.checker, scope, bound) for bound in bounds]
        own = [impls.implementors(self.checker, trait) for trait in traits if isinstance(trait, Definition)]
        example = next((str(each[0]) for each in own if each), "TYPE") if own else "i32" if "Int" in traits else "f32"
        return self._type(name, example)

    def opaque(self, name: str, type_: types.Opaque, span: Span) -> types.Type:
        if not type_.admits(given := self._type(name, "TYPE")):
            raise UsageError(f"`{name}` must be `{type_}`, and `{given}` is not")
        return given

    def constant(self, name: str, type_: types.Type, span: Span) -> types.Known:
        text = self._needed(name, _example(type_))
        with parsing.reading(name, text):
            return expressions.constant(self.checker, self._scope(), parsing.expression(text), type_)

    def host_default(self, parameter: tree.Parameter, type_: types.Type) -> types.Known:
        assert parameter.default
        why = f", whose default `{' '.join(parameter.default.span.text.split())}` needs the arguments of a launch"
        self._needed(parameter.name, _example(type_), why)
        return super().host_default(parameter, type_)

    def keeps_default(self, name: str, type_: types.Type) -> bool:
        return self.settings.get(name) is None

    def rank(self, name: str) -> int:
        text = self.settings.get(f"{name}.rank")
        if text is None:
            return self.picks.rank(name)
        if text not in map(str, range(limits.TENSOR_RANK + 1)):
            raise UsageError(f"`{name}.rank` must be a number from 0 to {limits.TENSOR_RANK}, not `{text}`")
        return int(text)

    def is_dense(self, name: str) -> bool:
        return not self.settings.flag(f"{name}.strided")

    def is_transposed(self, name: str) -> bool:
        return self.settings.flag(f"{name}.transposed")

    def alignment(self, name: str) -> Alignment:
        return self.settings.alignment(name)

    def layout(self, name: str) -> types.Type | None:
        if self.settings.get(setting := f"{name}.layout") is None:
            return None
        layout = self._type(setting, "TYPE")
        if impls.implements(self.checker, layout, "view", "Layout", self.definition.item.span) is None:
            raise UsageError(f"`{layout}` is not a layout, and `{setting}` must be one")
        return layout

    def box(self, name: str, element: types.Scalar) -> tuple[tuple[int, ...], int]:
        box = _numbers(f"{name}.box", self._needed(f"{name}.box", "64,64"), 1, 5)
        return box, int(self.settings.choice(f"{name}.swizzle", ("0", "32", "64", "128")) or 0)

    def variant(self, name: str, enum: types.Enum) -> int:
        names = [variant.name for variant in enum.variants]
        text = self._needed(name, f" or --set {name}=".join(names))
        qualified = [f"{enum.declaration.name}::{each}" for each in names]
        return qualified.index(text) if text in qualified else names.index(str(self.settings.choice(name, names)))

    def of_a_plan(self, name: str, type_: types.Struct, span: Span, mutable: bool) -> types.Type:
        program, element = self.checker.program, type_.arguments[0] if type_.arguments else None
        if not (self.exemplars and name in tile_parameters(program, self.definition)):
            raise UsageError(f"`{name}` is a `{type_}`, and a plan binds only parameters such as `&Tile<T>`")
        if not isinstance(element, types.Scalar):
            raise UsageError(f"`{name}` is a tile, which holds a scalar type, not `{element}`")
        self.operands[name] = operand = self.exemplars.operand(name, element, mutable)
        matcher = Matcher(Signature(program, self.definition), self.checker, {}, {})
        return matcher.concrete(name, types.Reference(type_, mutable), operand).parts[0]

    def form(self, parameter: str, name: str, buffer: types.Reference) -> BufferForm:
        if parameter not in self.operands:
            return super().form(parameter, name, buffer)
        (array,) = (part for part in parts_of(self.operands[parameter]) if isinstance(part, Region))
        return buffers.forms([Buffer(name, array, buffer)], [0], self.checker.target, self.is_block_kernel)[0]

    def _needed(self, name: str, example: str, why: str = "") -> str:
        text = self.settings.get(name)
        if text is None:
            slip = [each for each in self.settings.given if did_you_mean(each, [name])]
            advice = f"write `{name}`, not `{slip[0]}`" if slip else f"add, for example, --set {name}={example}"
            raise UsageError(f"`{self.definition.name}` needs `{name}`{why}; {advice}")
        return text

    def _scope(self) -> Scope:
        return Scope(self.checker.program.root, dict(self.bindings))

    def _type(self, name: str, example: str) -> types.Type:
        text = self._needed(name, example)
        with parsing.reading(name, text):
            written = parsing.type_(text)
            if is_unbound(type_ := declared.stored_type(self.checker, self._scope(), written)):
                raise CompileError(f"`{type_}` is not a complete type", written.span, "give its generic arguments")
        return type_

    def _with_geometry(self, wanted: Specialisation) -> Specialisation:
        launch = kernels.launch_of(self.definition)
        # `#[launch(cube_dim = cube_dim)]` may name a comptime parameter, which has taken the setting.
        text = None if launch and "cube_dim" in self.bindings else self.settings.get("cube_dim")
        if text is not None:
            wanted = replace(wanted, cube_dim=counts("cube_dim", text))
        if launch and launch.block and "stages" not in self.bindings and (stages := self.settings.get("stages")):
            wanted = replace(wanted, stages=_number("stages", stages))
        if launch:
            return wanted
        mode = self.settings.choice("launch", ("units", "cubes")) or "cubes"
        if mode == "cubes" and text is None:
            advice = "add --set cube_dim=256 for cubes of that size, or --set launch=units for independent units"
            raise UsageError(f"`{self.definition.name}` has no `#[launch]`; {advice}")
        return replace(wanted, caller_mode=mode)


def _example(type_: types.Type) -> str:
    if type_ is types.BOOL or isinstance(type_, types.Enum):
        return types.show_value(type_, types.zero_of(type_))
    return "4" if isinstance(type_, types.Scalar) and type_.is_integer else "VALUE"


def _number(name: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise UsageError(f"`{name}` must be a whole number from 1 to 999999999, not `{text}`")
    return int(text)


def _numbers(name: str, text: str, lowest: int, most: int) -> tuple[int, ...]:
    """Of `64`, `8,8` or `(8, 8, 4)`."""
    parts = [part.strip() for part in text.removeprefix("(").removesuffix(")").split(",")]
    if len(parts) > most or not all(part.isdecimal() and len(part) < 20 and int(part) >= lowest for part in parts):
        raise UsageError(f"`{name}` must be up to {most} whole numbers from {lowest} up, as in 8,8, not `{text}`")
    return tuple(map(int, parts))


def counts(name: str, text: str, lowest: int = 1) -> tuple[int, int, int]:
    x, y, z, *_ = [*_numbers(name, text, lowest, 3), 1, 1]
    return x, y, z
