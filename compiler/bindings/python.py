"""Works out a program's functions, classes and constants, and renders templates/python."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cubec.compiler import limits
from cubec.compiler.bindings.annotations import Annotations, TileMemory, declarations
from cubec.compiler.bindings.naming import python_names
from cubec.compiler.bindings.signatures import OpenSignature, place_of, types_and_constants
from cubec.compiler.check import kernels, paths
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.emit import templating
from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree
from cubec.compiler.syntax.comments import FILE, doc_comments, doc_of

# What the module's own text needs. Any other name in it starts with `_ALIAS`.
_RESERVED = {"bool", "complex", "float", "int", "str", "tuple", "type", "staticmethod", "annotations"}
_RESERVED |= {"_cubec", "_numpy", "_typing", "_module"}
# The attributes of the classes' base.
_RESERVED_MEMBERS = _RESERVED | {"self", "_type", "_spellings", "_opened", "_variant_name"}
_RESERVED_MEMBERS |= {"_definition", "_variant", "_names", "_items", "_constants", "_varying", "_reopened", "_replace"}
# Before the name of a class, for use in one where a field or a variant hides that name.
_ALIAS = "_class_"
_OMITTED = "_cubec.OMITTED"
_WIDTH = 120


class Parameter(NamedTuple):
    name: str
    annotation: str
    doc: str = ""
    default: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.annotation}" + (f" = {self.default}" if self.default else "")


class Function(NamedTuple):
    """A kernel, or a variant of an enum."""

    name: str
    original: str
    doc: str
    # With "*" before those that go by name alone.
    parameters: Sequence[Parameter | str]
    # For each name that had to change, the one in the .cube file.
    spellings: dict[str, str]


class Class(NamedTuple):
    name: str
    place: tuple[str, str]
    doc: str
    fields: list[Parameter]
    variants: list[Function]
    spellings: dict[str, str]
    # How its own body names it.
    inner_name: str


class Binder:
    """`memories` has what the plans put behind each tile, by the names of its kernel and its parameter."""

    def __init__(self, program: Program, memories: Mapping[tuple[str, str], Collection[TileMemory]]) -> None:
        self.program, self.memories = program, memories
        self.kernels, items = program.kernels, types_and_constants(program)
        visible = {name: each for name, each in items.items() if _has_class(each)}
        reached = self._reached([*self.kernels.values(), *visible.values()])
        taken = _RESERVED | {_ALIAS + name for name in [*visible, *(each.name for each in reached)]}
        self.names = python_names([*self.kernels, *items], taken)
        self.classes = {each: self.names[name] for name, each in reversed(visible.items())}
        for each in reached:
            if each not in self.classes:
                others = {*taken, *self.names.values(), *self.classes.values()}
                self.classes[each] = python_names([each.name], others)[each.name]
        self.classes = {each: self.classes[each] for each in reached}
        # `class_` adds one for each class whose name it hides.
        self.aliases: dict[str, str] = {}
        # A class that the file imports under several names.
        self.synonyms = {self.names[name]: self.classes[each] for name, each in visible.items()}
        self.synonyms = {name: other for name, other in self.synonyms.items() if name != other}
        self.values = {name: each for name, each in items.items() if isinstance(each.item, tree.Const | tree.TypeAlias)}

    def _reached(self, start: list[Definition]) -> list[Definition]:
        """The structs and enums among these, and all that their signatures lead to."""
        waiting = list(dict.fromkeys(start))
        for definition in waiting:
            signature = OpenSignature(self.program, definition)
            found = [signature.type_of(each) for each in _written_types(definition.item)]
            for generic in definition.item.generics:
                found += itertools.chain(*signature.implementors(generic.name))
            for each in (each for type_ in found for each in declarations(type_)):
                waiting += [each] * (each not in waiting)
        return list(filter(_has_class, waiting))

    def function(self, name: str, kernel: Definition) -> Function:
        signature, item = OpenSignature(self.program, kernel), kernels.function_of(kernel)
        annotations = Annotations(signature, self.classes)
        names = python_names([*(each.name for each in item.parameters), *(each.name for each in item.generics)])
        parameters: list[Parameter | str] = []
        for each in item.parameters:
            memories = self.memories.get((name, each.name), ())
            annotation = annotations.of(signature.type_of(each.type), memories)
            default = _default(each.default, annotation) if each.default else "None" if "unbound" in memories else None
            # Python has no required parameter after one with a default, unless it goes by name.
            if not default and "*" not in parameters and any(getattr(one, "default", None) for one in parameters):
                parameters.append("*")
            parameters.append(Parameter(names[each.name], annotation, doc_of(each.pattern.span), default))
        parameters += ["*"] * bool(item.generics and "*" not in parameters)
        has_aliases = any(isinstance(each.item, tree.TypeAlias) for each in self.values.values())
        for generic in item.generics:
            if generic.const_type:
                annotation = annotations.of(signature.type_of(generic.const_type))
            else:
                annotation = annotations.of_generic(generic.name, has_aliases)
            default = _OMITTED if signature.is_inferred(generic.name) else None
            parameters.append(Parameter(names[generic.name], annotation, doc_of(generic.span), default))
        doc = _with_parameters(doc_of(item.span), parameters)
        return Function(self.names[name], name, doc, parameters, _changed(names))

    def class_(self, definition: Definition) -> Class:
        signature, item, name = OpenSignature(self.program, definition), definition.item, self.classes[definition]
        reserved = _RESERVED_MEMBERS | {_ALIAS + each for each in self.classes.values()}
        variants = item.variants if isinstance(item, tree.Enum) else ()
        names = python_names([each.name for each in variants], {*reserved, "dtype"})
        field_names = python_names([each.name for each in _fields(item)], {*reserved, *names.values()})
        hidden = {*names.values(), *field_names.values()}
        aliased = {each: _ALIAS + other for each, other in self.classes.items() if other in hidden}
        self.aliases |= {alias: self.classes[each] for each, alias in aliased.items()}
        annotations = Annotations(signature, self.classes | aliased)

        def fields(written: Sequence[tree.Field]) -> list[Parameter]:
            return [
                Parameter(field_names[each.name], annotations.of(signature.type_of(each.type)), doc_of(each.span))
                for each in written
            ]

        functions = []
        for each in variants:
            doc = _with_parameters(doc_of(each.span), parameters := fields(each.fields))
            functions.append(Function(names[each.name], each.name, doc, parameters, {}))
        own = fields(item.fields) if isinstance(item, tree.Struct) else []
        inner_name = annotations.classes[definition]
        return Class(name, place_of(definition), doc_of(item.span), own, functions, _changed(field_names), inner_name)

    def constants(self) -> Iterator[dict[str, str]]:
        """And the type aliases, but not those that only a launch can work out."""
        for name, definition in self.values.items():
            annotation, span = "_cubec.NamedType", definition.item.span
            if isinstance(definition.item, tree.Const):
                signature = OpenSignature(self.program, definition)
                try:
                    with limits.deep_recursion():
                        type_ = paths.named_constant(signature.checker, definition, {}, span).type
                except CompileError:
                    continue
                annotation = Annotations(signature, self.classes).of(type_)
            yield {"name": self.names[name], "original": name, "annotation": annotation, "doc": doc_of(span)}

    def render(self, **context: Any) -> str:
        """`context` has what the runtime needs to load the program."""
        classes, constants = list(map(self.class_, self.classes)), list(self.constants())
        functions = [self.function(*each) for each in self.kernels.items()]
        exported = [each.name for each in classes] + [each["name"] for each in constants] + list(self.synonyms)
        exported += [each.name for each in functions]
        plans_name = python_names(["plans"], {*self.names.values(), *self.classes.values()})["plans"]
        exported += [plans_name] * bool(context.get("plans"))
        root = self.program.root.source
        return templating.render(
            "python/module.j2",
            doc=doc_comments(root.text)[FILE] or f"The kernels of {root.name}.",
            classes=classes,
            aliases=self.aliases | self.synonyms,
            constants=constants,
            functions=functions,
            plans_name=plans_name,
            exported=map(_quoted, sorted(exported)),
            quoted=_quoted,
            block=_block,
            docstring=_docstring,
            call=_call,
            **context,
        )


def _has_class(definition: Definition) -> bool:
    is_handle = definition.module.is_library and definition.name in ("Option", "View", "TypedView", "TensorMap")
    return isinstance(definition.item, tree.Struct | tree.Enum) and not is_handle


def _fields(item: tree.Item) -> Sequence[tree.Field]:
    if isinstance(item, tree.Enum):
        return [field for variant in item.variants for field in variant.fields]
    return item.fields if isinstance(item, tree.Struct) else ()


def _written_types(item: tree.Item) -> list[tree.Node]:
    if isinstance(item, tree.Function):
        return [each.type for each in item.parameters] + [each.const_type for each in item.generics if each.const_type]
    return [each.type for each in _fields(item)]


def _changed(names: dict[str, str]) -> dict[str, str]:
    return {spelled: name for name, spelled in names.items() if spelled != name}


def _default(written: tree.Expression, annotation: str) -> str:
    """It is only shown. A launch that leaves the parameter out takes the value from the .cube file."""
    text = {"true": "True", "false": "False"}.get(written.span.text, written.span.text)
    is_plain = re.fullmatch(r"True|False|None|-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?", text)
    fits = is_plain and re.search(rf"^({type(ast.literal_eval(text)).__name__}|float)\b|None$", annotation)
    return text if fits else _OMITTED


def _with_parameters(doc: str, parameters: Iterable[Parameter | str]) -> str:
    notes = [f"{each.name}: {each.doc}" for each in parameters if isinstance(each, Parameter) and each.doc]
    listed = "".join(f"\n    {note.replace(chr(10), chr(10) + ' ' * 8)}" for note in notes)
    return f"{doc}\n\nArgs:{listed}".lstrip() if notes else doc


def _escaped(text: str, kept: Collection[str] = "") -> str:
    """Without backslashes of its own, and with nothing that cannot be seen."""
    return "".join(
        each if each in kept or (each.isprintable() and each != "\\") else each.encode("unicode_escape").decode()
        for each in text
    )


def _quoted(value: str | Sequence[str] | dict[str, str]) -> str:
    if isinstance(value, str):
        return '"' + _escaped(value).replace('"', '\\"') + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(each)}" for key, each in value.items()) + "}"
    return ", ".join(map(_quoted, value))


def _block(text: str) -> str:
    """A literal of several lines."""
    inner = re.sub(r'"(?="|\Z)', r'\\"', _escaped(text, "\n"))
    # mypy takes its settings from such a line even inside a string.
    return '"""' + re.sub(r"(?m)^#(?= mypy:)", r"\\x23", inner) + '"""'


def _docstring(text: str, depth: int) -> str:
    """With its line end, or nothing if there is no text."""
    return text and textwrap.indent(_block(text + "\n" * ("\n" in text)), " " * 4 * depth) + "\n"


def _call(head: str, items: Iterable[object], tail: str, depth: int) -> str:
    """A list in brackets: on one line if it fits, and else with a line for each item."""
    margin, listed = " " * 4 * depth, list(map(str, items))
    if len(line := f"{margin}{head}{', '.join(listed)}{tail}") <= _WIDTH:
        return line
    return "\n".join([margin + head, *(f"{margin}    {each}," for each in listed), margin + tail])
