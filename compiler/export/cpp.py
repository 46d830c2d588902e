"""Writes a header, and a CUDA or HIP file with the kernels and a launcher for each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cubec.compiler import abi, pipeline
from cubec.compiler.emit import c_native, dialects
from cubec.compiler.emit.names import plain
from cubec.compiler.emit.templating import render
from cubec.compiler.export import forms
from cubec.compiler.export.cpp_printer import CppPrinter, Scalars
from cubec.compiler.export.kernels import Kernel, Variant
from cubec.compiler.export.wording import Identifiers, comment

_OWN_NAMES = frozenset({"cubec", "std", "alloca", "offsetof", "va_arg", "va_copy", "va_end", "va_start"})
_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9]{2,}|[A-Z][A-Z0-9]*_\w+")


def _is_reserved(name: str) -> bool:
    return name in _OWN_NAMES or dialects.is_reserved(name) or bool(_MACRO_LIKE.fullmatch(name))


def files(name: str, kernels: Sequence[Kernel]) -> dict[str, str]:
    target = kernels[0].accepted.target
    writer = _Writer(f"{plain(name)}_kernels", target.name, kernels)
    context = {
        "namespace": writer.namespace,
        "api": target.name,
        "target": target,
        "types": [writer.declaration(form) for form in writer.type_names],
        "kernels": [writer.launcher(kernel) for kernel in kernels],
        "headers": sorted(writer.scalars.headers),
        "header": f"{name}.h",
        "source": f"{name}.{'cu' if target.name == 'cuda' else 'hip'}",
        "has_descriptors": any(each.code.description.descriptors for kernel in kernels for each in kernel.variants),
        "comment": comment,
        "quoted": c_native.quoted,
    }
    return {str(context[part]): render(f"cpp/{part}.j2", **context) for part in ("header", "source")}


class _Writer:
    def __init__(self, namespace: str, api: str, kernels: Sequence[Kernel]) -> None:
        self.namespace, self.scalars = namespace, Scalars(api)
        names = Identifiers(_is_reserved, [namespace])
        self.functions = {kernel.name: names.fresh(kernel.name) for kernel in kernels}
        named = forms.named_types([member.form for kernel in kernels for member in kernel.members])
        self.type_names = {form: names.fresh(form.name) for form in named}

    def scope(self) -> Identifiers:
        """For fields and parameters, which must not hide a type."""
        return Identifiers(_is_reserved, [self.namespace, *self.type_names.values()])

    def field_names(self, record: forms.Record) -> list[str]:
        scope = self.scope()
        return [scope.fresh(field.name) for field in record.fields]

    def variant_names(self, choice: forms.Choice) -> list[str]:
        scope = Identifiers(_is_reserved, [self.namespace, self.type_names[choice], "value"])
        return [scope.fresh(variant.name) for variant in choice.variants]

    def type(self, form: forms.Form, prefix: str = "") -> str:
        parts = [self.type(part, prefix) for part in form.parts]
        match form:
            case forms.Number():
                return self.scalars.spelled(form.type)
            case forms.Memory():
                element = "const " * (not form.written) + self.scalars.spelled(form.element)
                return f"cubec::Array<{element}>" if form.rank is None else f"cubec::Tensor<{element}, {form.rank}>"
            case forms.Layered():
                return f"cubec::View<{', '.join(parts)}>"
            case forms.Sequence():
                return f"std::tuple<{', '.join(parts)}>" if form.is_tuple else f"std::array<{parts[0]}, {len(parts)}>"
            case forms.Optional():
                return f"std::optional<{parts[0]}>"
            case forms.Record() | forms.Choice():
                return prefix + self.type_names[form]
        return "std::nullopt_t"

    def fields(self, record: forms.Record, prefix: str = "") -> list[str]:
        return [
            f"{self.type(form, prefix)} {name}"
            for name, form in zip(self.field_names(record), record.parts, strict=True)
        ]

    def declaration(self, form: forms.Record | forms.Choice) -> dict[str, Any]:
        described = {"name": self.type_names[form], "notes": form.documentation}
        if isinstance(form, forms.Record):
            return {**described, "kind": "struct", "fields": self.fields(form)}
        # A variant may be named after the struct that it holds.
        payloads = [self.fields(variant, f"{self.namespace}::") for variant in form.variants]
        variants = dict(zip(self.variant_names(form), payloads, strict=True))
        if form.parts:
            return {**described, "kind": "variant", "variants": variants}
        values = [f"{name} = {number}" for name, number in zip(variants, form.discriminants, strict=True)]
        return {**described, "kind": "enum", "values": values}

    def passing(self, launch: str, name: str, form: forms.Form, value: str) -> Iterator[str]:
        """The statements that hand an argument's scalars and buffers to the launch."""

        def fields(record: forms.Record, whole: str) -> Iterator[str]:
            for field, own in zip(record.fields, self.field_names(record), strict=True):
                yield from self.passing(launch, f"{name}.{field.name}", field.form, f"{whole}.{own}")

        def if_held(test: str, payload: forms.Form, statements: Iterator[str]) -> Iterator[str]:
            if payload.scalars:
                yield f"if ({test}) {{"
                yield from (f"    {each}" for each in statements)
                yield f"}} else {{ {launch}.skip({len(payload.scalars)}); }}"

        quoted = c_native.quoted(name)
        match form:
            case forms.Number() if form.type.name == "usize":
                yield f"{launch}.size({quoted}, {value});"
            case forms.Number():
                yield f"{launch}.number({value});"
            case forms.Memory():
                yield f"{launch}.buffer({quoted}, {value});"
            case forms.Layered():
                yield from self.passing(launch, name, form.source, f"{value}.source")
                yield from self.passing(launch, f"{name}.layout", form.layout, f"{value}.layout")
            case forms.Sequence():
                for at, item in enumerate(form.items):
                    yield from self.passing(launch, f"{name}[{at}]", item, f"std::get<{at}>({value})")
            case forms.Optional():
                yield f"{launch}.number({value}.has_value());"
                yield from if_held(value, form.item, self.passing(launch, name, form.item, f"{value}.value()"))
            case forms.Record():
                yield from fields(form, value)
            case forms.Choice() if not form.is_tagged:
                yield from fields(form.variants[0], f"std::get<0>({value}.value)")
            case forms.Choice() if not form.parts:
                yield f"{launch}.tag({quoted}, int64_t({value}), {{{', '.join(map(str, form.discriminants))}}});"
            case forms.Choice():
                yield f"{launch}.number({value}.value.index());"
                for at, variant in enumerate(form.variants):
                    payload = fields(variant, f"std::get<{at}>({value}.value)")
                    yield from if_held(f"{value}.value.index() == {at}", variant, payload)

    def launcher(self, kernel: Kernel) -> dict[str, Any]:
        scope = self.scope()
        names = [scope.fresh(member.name) for member in kernel.members]
        parameters = [
            f"{type_} {name}" if isinstance(form, forms.Number) else f"const {type_}& {name}"
            for name, (_, form) in zip(names, kernel.members, strict=True)
            for type_ in [self.type(form)]
        ]
        stated = kernel.stated_count and scope.fresh(kernel.stated_count)
        if stated:
            parameters.append(f"{'size_t' if kernel.stated_count == 'units' else 'cubec::Cubes'} {stated}")
        stream, launch = scope.fresh("stream"), scope.fresh("launch")
        pairs = zip(names, kernel.members, strict=True)
        return {
            "kernel": kernel,
            "function": self.functions[kernel.name],
            "parameters": parameters,
            "stated": stated,
            "stream": stream,
            "launch": launch,
            "statements": [
                line for name, each in pairs for line in [*self.passing(launch, *each, name)] or [f"(void){name};"]
            ],
            "variants": [self.variant(variant) for variant in kernel.variants],
        }

    def variant(self, variant: Variant) -> dict[str, Any]:
        codes = {"direct": variant.code, "folded": variant.folded}
        return {
            "program": CppPrinter(variant, self.scalars).printed(),
            "demands": variant.demands,
            "codes": {name: _code(variant, code) for name, code in codes.items() if code},
        }


def _code(variant: Variant, code: pipeline.Generated) -> dict[str, Any]:
    description = code.description
    sources = [
        f"buffer({variant.buffer_of(each)})" if isinstance(each, abi.Binding) else str(each.source)
        for each in description.parameters
    ]
    # Variants and other exports have entry points of the same name.
    source = re.sub(r'(?m)^extern "C" __global__', "static __global__", code.source)
    return {"source": source, "description": description, "sources": sources}
