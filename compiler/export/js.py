"""Writes an ES module with the kernels and a launcher for each, its TypeScript declarations, and the WGSL."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from cubec.compiler import abi, pipeline, types
from cubec.compiler.emit.templating import render
from cubec.compiler.export import forms
from cubec.compiler.export.js_printer import KEYWORDS, JsPrinter
from cubec.compiler.export.kernels import Kernel, Variant
from cubec.compiler.export.wording import Identifiers, comment

# What the declarations define or refer to, and the names that no TypeScript type can have.
_TYPE_NAMES = re.compile(
    r"GPU\w*|ArrayArgument|TensorArgument|Encoder|Kernels|LaunchError|Error|Promise|Record|ArrayBuffer|ArrayBufferView"
    r"|any|bigint|boolean|never|number|object|string|symbol|unknown|infer|keyof|readonly|unique|as|type"
)


def files(name: str, kernels: Sequence[Kernel]) -> dict[str, str]:
    declarations = _Declarations(kernels)
    # The promise that `load` gives would call a member named `then`.
    in_place_of_then = Identifiers(lambda _: True, [kernel.name for kernel in kernels]).fresh("then")
    names = [in_place_of_then if kernel.name == "then" else kernel.name for kernel in kernels]
    context = {
        "module": f"{name}.js",
        "target": kernels[0].accepted.target,
        "needs_subgroups": any(_has_planes(each.code) for kernel in kernels for each in kernel.variants),
        "types": [(own, form.documentation, declarations.definition(form)) for form, own in declarations.names.items()],
        "kernels": [_launcher(own, kernel, declarations) for own, kernel in zip(names, kernels, strict=True)],
        "comment": comment,
        "json": json.dumps,
    }
    return {
        f"{name}.js": render("js/module.j2", **context),
        f"{name}.d.ts": render("js/declarations.j2", **context),
        **{f"{name}.{kernel.name}.wgsl": kernel.variants[0].code.source for kernel in kernels},
    }


def _has_planes(code: pipeline.Generated) -> bool:
    return "\nenable subgroups;" in code.source


def _key(name: str) -> str:
    return name if name.isascii() else json.dumps(name)


def _launcher(name: str, kernel: Kernel, declarations: _Declarations) -> dict[str, Any]:
    scope = Identifiers(KEYWORDS.__contains__)
    parameters = [f"{scope.fresh(each.name)}: {declarations.type(each.form)}" for each in kernel.members]
    if stated := kernel.stated_count:
        parameters.append(f"{scope.fresh(stated)}: number{' | readonly number[]' * (stated == 'cubes')}")
    return {
        "name": name,
        "key": _key(name),
        "kernel": kernel,
        "parameters": [*parameters, f"{scope.fresh('encoder')}?: Encoder"],
        "members": [[each.name, _described(each.form)] for each in kernel.members],
        "variants": [_variant(variant) for variant in kernel.variants],
    }


def _variant(variant: Variant) -> dict[str, Any]:
    codes = {"direct": variant.code, "folded": variant.folded}
    return {
        "program": JsPrinter(variant).printed(),
        "demands": [dict(zip(("lanes", "dense", "twin"), each, strict=True)) for each in variant.demands],
        "codes": {name: _code(variant, code) for name, code in codes.items() if code},
    }


def _code(variant: Variant, code: pipeline.Generated) -> dict[str, Any]:
    description = code.description
    return {
        "entry": description.entry,
        "bindings": [{"buffer": variant.buffer_of(each), "written": each.writable} for each in description.bindings],
        "fields": [[each.source, abi.passed_as(each.type).name] for each in description.fields],
        # For a template literal.
        "wgsl": re.sub(r"[\\`$]", r"\\\g<0>", code.source),
    }


def _described(form: forms.Form) -> dict[str, Any]:
    """As `Launch.take` in templates/js/launch.j2 reads it."""
    match form:
        case forms.Number():
            return {"kind": "number", "type": form.type.name}
        case forms.Memory():
            return {"kind": "memory", "size": form.element.size, "rank": form.rank, "written": form.written}
        case forms.Layered():
            return {"kind": "view", "source": _described(form.source), "layout": _described(form.layout)}
        case forms.Optional():
            return {"kind": "option", "item": _described(form.item), "zeros": form.item.scalars}
        case forms.Choice():
            variants = [
                {
                    "name": each.name,
                    "payload": _described(_payload(each)) if each.fields else None,
                    "zeros": each.scalars,
                }
                for each in form.variants
            ]
            return {"kind": "enum", "name": form.name, "tagged": form.is_tagged, "variants": variants}
        case forms.Record() if not form.is_positional:
            return {"kind": "struct", "fields": [[each.name, _described(each.form)] for each in form.fields]}
        case forms.Record() | forms.Sequence():
            return {"kind": "sequence", "items": [_described(each) for each in form.parts]}
    return {"kind": "absent"}


def _payload(variant: forms.Record) -> forms.Form:
    return variant.parts[0] if variant.is_positional and len(variant.fields) == 1 else variant


class _Declarations:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        scope = Identifiers(lambda name: name in KEYWORDS or bool(_TYPE_NAMES.fullmatch(name)))
        named = forms.named_types([member.form for kernel in kernels for member in kernel.members])
        self.names: dict[forms.Record | forms.Choice, str] = {form: scope.fresh(form.name) for form in named}

    def type(self, form: forms.Form) -> str:
        match form:
            case forms.Number():
                return "boolean" if form.type is types.BOOL else "number"
            case forms.Memory() if form.rank is None:
                return "ArrayArgument"
            case forms.Memory():
                shape = f"TensorArgument<readonly [{', '.join(['number'] * (form.rank or 0))}]>"
                return f"GPUBuffer | {shape}" if form.rank == 1 else shape
            case forms.Layered():
                return f"{{ source: {self.type(form.source)}; layout: {self.type(form.layout)} }}"
            case forms.Optional():
                return f"{self.type(form.item)} | null"
            case forms.Record() | forms.Choice():
                return self.names.get(form) or self.definition(form)
            case forms.Sequence():
                return f"readonly [{', '.join(map(self.type, form.items))}]"
        return "null"

    def definition(self, form: forms.Record | forms.Choice) -> str:
        if isinstance(form, forms.Choice):
            return " | ".join(
                f"{{ {_key(each.name)}: {self.type(_payload(each))} }}" if each.fields else json.dumps(each.name)
                for each in form.variants
            )
        if form.is_positional:
            return self.type(forms.Sequence(form.parts, is_tuple=True))
        fields = "; ".join(f"{_key(each.name)}: {self.type(each.form)}" for each in form.fields)
        return f"{{ {fields} }}" if fields else "Record<string, never>"
