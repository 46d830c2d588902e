"""Writes a header, and a CUDA or HIP file with the kernels and a launcher for each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cubec.compiler.emit import c_native
from cubec.compiler.emit.names import plain
from cubec.compiler.emit.templating import render
from cubec.compiler.export import forms
from cubec.compiler.export.cpp_printer import CppLaunchPrinter, Scalars, is_reserved
from cubec.compiler.export.kernels import Kernel
from cubec.compiler.export.wording import Identifiers, comment
from cubec.compiler.host import aliasing


def files(name: str, kernels: Sequence[Kernel]) -> dict[str, str]:
    target = kernels[0].accepted.target
    writer = _Writer(f"{plain(name)}_kernels", target.name, kernels)
    context = {
        "namespace": writer.namespace,
        "api": target.name,
        "target": target,
        "writer": writer,
        "kernels": [writer.launcher(kernel) for kernel in kernels],
        "headers": sorted(writer.scalars.headers),
        "header": f"{name}.h",
        "source": f"{name}.{'cu' if target.name == 'cuda' else 'hip'}",
        "has_descriptors": any(code.description.descriptors for kernel in kernels for code in kernel.codes),
        "comment": comment,
        "programs": writer.programs,
        "most_work": aliasing.MOST_WORK,
    }
    return {str(context[part]): render(f"cpp/{part}.j2", **context) for part in ("header", "source")}


class _Writer:
    def __init__(self, namespace: str, api: str, kernels: Sequence[Kernel]) -> None:
        self.namespace, self.scalars = namespace, Scalars(api)
        self.programs: dict[str, str] = {}
        names = Identifiers(is_reserved, [namespace])
        self.functions = {kernel.name: names.fresh(kernel.name) for kernel in kernels}
        named = forms.named_types(form for kernel in kernels for form in kernel.members.values())
        self.type_names = {form: names.fresh(form.name) for form in named}

    def scope(self) -> Identifiers:
        """For fields and parameters, which must not hide a type."""
        return Identifiers(is_reserved, [self.namespace, *self.type_names.values()])

    def fields(self, record: forms.Record) -> dict[str, forms.Form]:
        """By their names in C++."""
        return dict(zip(map(self.scope().fresh, record.field_names), record.parts, strict=True))

    def variants(self, choice: forms.Choice) -> dict[str, forms.Record]:
        """By their names in C++."""
        scope = Identifiers(is_reserved, [self.namespace, self.type_names[choice], "value"])
        return {scope.fresh(variant.name): variant for variant in choice.variants}

    def type(self, form: forms.Form, prefix: str = "") -> str:
        parts = [self.type(part, prefix) for part in form.parts]
        match form:
            case forms.Number():
                return self.scalars.spelled(form.type)
            case forms.Memory():
                element = "const " * (not form.written) + parts[0]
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

    def leaves(self, name: str, form: forms.Form, value: str) -> Iterator[str]:
        """An expression for each of an argument's scalars and buffers."""
        match form:
            case forms.Number() if form.type.is_float and form.type.bits < 32:
                yield f"cubec::bits_as<uint32_t>({value})"
            case forms.Number() | forms.Memory():
                yield value
            case forms.Layered(parts=(source, layout)):
                yield from self.leaves(name, source, f"{value}.source")
                yield from self.leaves(f"{name}.layout", layout, f"{value}.layout")
            case forms.Sequence():
                for at, item in enumerate(form.parts):
                    yield from self.leaves(f"{name}[{at}]", item, f"std::get<{at}>({value})")
            case forms.Optional(parts=(item,)):
                yield f"{value}.has_value()"
                yield from (f"{value} ? {each} : 0" for each in self.leaves(name, item, f"{value}.value()"))
            case forms.Record():
                for field, (own, part) in zip(form.field_names, self.fields(form).items(), strict=True):
                    yield from self.leaves(f"{name}.{field}", part, f"{value}.{own}")
            case forms.Choice() if not form.is_tagged:
                yield from self.leaves(name, form.variants[0], f"std::get<0>({value}.value)")
            case forms.Choice() if not form.parts:
                discriminants = ", ".join(map(str, form.discriminants))
                yield f"cubec::tag({c_native.quoted(name)}, int64_t({value}), {{{discriminants}}})"
            case forms.Choice():
                yield f"uint32_t({value}.value.index())"
                for at, variant in enumerate(form.variants):
                    payload = self.leaves(name, variant, f"std::get<{at}>({value}.value)")
                    yield from (f"{value}.value.index() == {at} ? {each} : 0" for each in payload)

    def launcher(self, kernel: Kernel) -> dict[str, Any]:
        scope, parameters, leaves = self.scope(), [], list[str]()
        for name, form in kernel.members.items():
            own, type_ = scope.fresh(name), self.type(form)
            parameters.append(f"{type_} {own}" if isinstance(form, forms.Number) else f"const {type_}& {own}")
            leaves += self.leaves(name, form, own)
        if mode := kernel.stated_count:
            parameters.append(f"{'size_t' if mode == 'units' else 'cubec::Cubes'} {(stated := scope.fresh(mode))}")
            leaves += [stated] if mode == "units" else [f"{stated}.{axis}" for axis in "xyz"]
        printer = CppLaunchPrinter(kernel, self.programs, self.scalars)
        return {
            "kernel": kernel,
            "function": self.functions[kernel.name],
            "parameters": parameters,
            "stream": scope.fresh("stream"),
            "leaves": leaves,
            "inputs": printer.parameters(),
            "body": printer.printed(),
            # Variants and other exports have entry points of the same name.
            "sources": [re.sub(r'(?m)^extern "C" __global__', "static __global__", e.source) for e in kernel.codes],
        }
