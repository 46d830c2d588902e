"""Writes an ES module with the kernels and a launcher for each, its TypeScript declarations, and the WGSL."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from cubec.compiler import abi, pipeline, records, types
from cubec.compiler.emit.templating import render
from cubec.compiler.export import forms
from cubec.compiler.export.js_printer import KEYWORDS, JsLaunchPrinter, is_reserved
from cubec.compiler.export.kernels import Kernel
from cubec.compiler.export.wording import Identifiers, comment
from cubec.compiler.host import aliasing

# What the declarations define or refer to, and the names that no TypeScript type can have.
_TYPE_NAMES = re.compile(
    r"GPU\w*|Float32Array|ArrayArgument|TensorArgument|Encoder|Kernels|LaunchError|Error|Promise|Record|ArrayBuffer|ArrayBufferView"
    r"|any|bigint|boolean|never|number|object|string|symbol|unknown|infer|keyof|readonly|unique|as|type"
)


def files(name: str, kernels: Sequence[Kernel]) -> dict[str, str]:
    declarations, programs = _Declarations(kernels), dict[str, str]()
    # The promise that `load` gives would call a member named `then`.
    in_place_of_then = Identifiers(lambda _: True, [kernel.name for kernel in kernels]).fresh("then")
    names = [in_place_of_then if kernel.name == "then" else kernel.name for kernel in kernels]
    context = {
        "module": f"{name}.js",
        "target": kernels[0].accepted.target,
        "needs_subgroups": any("\nenable subgroups;" in code.source for kernel in kernels for code in kernel.codes),
        "types": [(own, form.documentation, declarations.definition(form)) for form, own in declarations.names.items()],
        "kernels": [_launcher(*pair, declarations, programs) for pair in zip(names, kernels, strict=True)],
        "programs": programs,
        "most_work": aliasing.MOST_WORK,
        "comment": comment,
        "json": json.dumps,
    }
    return {
        f"{name}.js": render("js/module.j2", **context),
        f"{name}.d.ts": render("js/declarations.j2", **context),
        **{f"{name}.{kernel.name}.wgsl": kernel.variants[0].code.source for kernel in kernels},
    }


def _key(name: str) -> str:
    return name if name.isascii() else json.dumps(name)


def _launcher(name: str, kernel: Kernel, declarations: _Declarations, programs: dict[str, str]) -> dict[str, Any]:
    scope, printer = Identifiers(KEYWORDS.__contains__), JsLaunchPrinter(kernel, programs, is_reserved)
    parameters = [f"{scope.fresh(own)}: {declarations.type(form)}" for own, form in kernel.members.items()]
    members = [[own, _described(form)] for own, form in kernel.members.items()]
    if stated := kernel.stated_count:
        members.append([stated, {"kind": stated}])
        parameters.append(f"{scope.fresh(stated)}: number{' | readonly number[]' * (stated == 'cubes')}")
    return {
        "name": name,
        "key": _key(name),
        "kernel": kernel,
        "parameters": [*parameters, f"{scope.fresh('encoder')}?: Encoder"],
        "members": members,
        "inputs": printer.names,
        "body": printer.printed(),
        "codes": list(map(_code, kernel.codes)),
    }


def _code(code: pipeline.Generated) -> dict[str, Any]:
    description = code.description
    return {
        "entry": description.entry,
        "written": [each.writable for each in description.bindings],
        "floats": [abi.passed_as(each.type).is_float for each in description.fields],
        # For a template literal.
        "wgsl": re.sub(r"[\\`$]", r"\\\g<0>", code.source),
    }


def _described(form: forms.Form) -> dict[str, Any]:
    """As `read` in templates/js/arguments.j2 takes it."""
    match form:
        case forms.Number():
            return {"kind": "number", "type": form.type.name}
        case forms.Memory():
            return {"kind": "memory", "size": records.aligned(form.element).size, "rank": form.rank}
        case forms.Optional(parts=(item,)):
            return {"kind": "option", "item": _described(item), "zeros": item.zeros}
        case forms.Choice():
            variants = [
                {"name": each.name, "payload": _described(_payload(each)) if each.parts else None, "zeros": each.zeros}
                for each in form.variants
            ]
            return {"kind": "enum", "name": form.name, "tagged": form.is_tagged, "variants": variants}
        case forms.Record() if not form.is_positional:
            fields = [[own, _described(each)] for own, each in form.fields.items()]
            return {"kind": "vector" if form.is_sequence else "struct", "fields": fields}
        case forms.Record() | forms.Sequence():
            return {"kind": "sequence", "items": [_described(each) for each in form.parts]}
    return {"kind": "absent"}


def _payload(variant: forms.Record) -> forms.Form:
    return variant.parts[0] if variant.is_positional and len(variant.parts) == 1 else variant


def _layout(element: types.Type) -> str:
    """A comment that says how to fill a buffer of records."""
    if not records.is_record(element):
        return ""
    placement, listed = records.aligned(element), []
    for field in records.fields(element, placement):
        steps = "".join(f" + {step} * index" for step in field.steps[1:])
        listed.append(f"{field.path.removeprefix('.')}: {types.scalar_of(field.type)} at {field.offset}{steps}")
    return f" /* items of {placement.size} bytes, with {', '.join(listed)} */"


class _Declarations:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        scope = Identifiers(lambda name: name in KEYWORDS or bool(_TYPE_NAMES.fullmatch(name)))
        named = forms.named_types(form for kernel in kernels for form in kernel.members.values())
        self.names: dict[forms.Record | forms.Choice, str] = {form: scope.fresh(form.name) for form in named}

    def type(self, form: forms.Form) -> str:
        match form:
            case forms.Number():
                return "boolean" if form.type is types.BOOL else "number"
            case forms.Memory() if form.rank is None:
                return f"ArrayArgument{_layout(form.element)}"
            case forms.Memory():
                shape = f"TensorArgument<readonly [{', '.join(['number'] * (form.rank or 0))}]>"
                return "GPUBuffer | " * (form.rank == 1) + shape + _layout(form.element)
            case forms.Optional(parts=(item,)):
                return f"{self.type(item)} | null"
            case forms.Record() | forms.Choice():
                return self.names.get(form) or self.definition(form)
            case forms.Sequence():
                return f"readonly [{', '.join(map(self.type, form.parts))}]"
        return "null"

    def definition(self, form: forms.Record | forms.Choice) -> str:
        if isinstance(form, forms.Choice):
            return " | ".join(
                f"{{ {_key(each.name)}: {self.type(_payload(each))} }}" if each.parts else json.dumps(each.name)
                for each in form.variants
            )
        if form.is_positional:
            return self.type(forms.Sequence(is_tuple=True, parts=form.parts))
        fields = "; ".join(f"{_key(own)}: {self.type(each)}" for own, each in form.fields.items())
        if form.is_sequence:
            return f"{{ {fields} }} | {self.type(forms.Sequence(is_tuple=True, parts=form.parts))} | Float32Array"
        return f"{{ {fields} }}" if fields else "Record<string, never>"
