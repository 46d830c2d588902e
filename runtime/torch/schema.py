"""A kernel's signature as the arguments of a PyTorch operator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.bindings.naming import python_names
from cubec.compiler.bindings.signatures import OpenSignature
from cubec.compiler.errors import LaunchError, UnsupportedError
from cubec.compiler.limits import COMPILER_LOCK
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.autotune.tuned import TunedKernel

_NUMBERS = {"Float": "float", "Int": "SymInt", "Numeric": "Scalar", "Scalar": "Scalar"}


class Argument(NamedTuple):
    name: str
    # As a schema spells it. None where an operator cannot take it.
    kind: str | None
    written: str
    is_option: bool = False
    # Whether the kernel does without it.
    has_default: bool = False
    is_mutable: bool = False
    is_flat: bool = False
    is_atomic: bool = False
    is_tile: bool = False
    # A tensor's dtype, unless that is generic.
    scalar: types.Scalar | None = None


def arguments_of(kernel: Kernel | TunedKernel) -> dict[str, Argument]:
    """The parameters and then the generics, without those that are tuned, or that only their defaults can fill."""
    if not isinstance(kernel, Kernel | TunedKernel):
        raise LaunchError(f"an operator is made of kernels, such as `module.saxpy`, not of a {type(kernel).__name__}")
    signature, found = kernel._launcher.signature, []
    launched = [form.kernel for form in kernel._forms.values()] if isinstance(kernel, TunedKernel) else [kernel]
    plans = [each._options.plan for each in launched if each._options.plan]
    with COMPILER_LOCK:
        declared = OpenSignature(signature.program, signature.kernel)
        for parameter in signature.function.parameters:
            has_default = bool(parameter.default and parameter.default.span.text != "None")
            plain = Argument(parameter.name, None, parameter.type.span.text, has_default=has_default)
            argument = _described(plain, declared.type_of(parameter.type), declared)
            if argument.is_tile and not plans:
                argument = argument._replace(kind=None)
            if not (argument.is_tile and any(parameter.name in plan.unbound for plan in plans)):
                found.append(argument)
        for name, generic in signature.generics.items():
            if generic.const_type:
                kind = _value_kind(declared.type_of(generic.const_type), declared)
            else:
                kind = "ScalarType" if _number_kind(name, declared) else None
            found.append(Argument(name, kind, "generic", has_default=declared.is_inferred(name)))
    tuned = kernel._tuned_names if isinstance(kernel, TunedKernel) else set()
    return {each.name: each for each in found if each.name not in tuned and (each.kind or not each.has_default)}


def _described(argument: Argument, type_: types.Type, declared: OpenSignature) -> Argument:
    if isinstance(type_, types.Enum) and type_.is_option:
        if argument.has_default:
            # To an operator, None would mean both the default and `None`.
            return argument
        argument, type_ = argument._replace(is_option=True), type_.parts[0]
    if not isinstance(type_, types.Reference):
        return argument._replace(kind=_value_kind(type_, declared), is_mutable=_can_write(type_))
    target, mutable = type_.target, type_.mutable
    if isinstance(target, types.Buffer | types.Tensor):
        item: Any = target.element
    elif isinstance(target, types.Struct) and (types.is_std(target, "View") or types.is_std(target, "Tile")):
        item = target.arguments[0]
    elif isinstance(target, types.Hole | types.Opaque) and _is_virtual_tensor(target, declared):
        item = None
    else:
        kind = _value_kind(target, declared)
        return argument._replace(kind=kind, is_mutable=not kind and _can_write(type_))
    scalar = types.lane_type(item)
    return argument._replace(
        kind="Tensor",
        is_mutable=mutable,
        is_flat=isinstance(target, types.Buffer),
        is_atomic=isinstance(item, types.Type) and any(isinstance(part, types.Atomic) for part in item.walk()),
        is_tile=types.is_std(target, "Tile"),
        scalar=scalar if isinstance(scalar, types.Scalar) else None,
    )


def _can_write(type_: types.Type) -> bool:
    return any(isinstance(part, types.Reference) and part.mutable for part in type_.walk())


def _is_virtual_tensor(type_: types.Hole | types.Opaque, declared: OpenSignature) -> bool:
    if isinstance(type_, types.Opaque):
        return "VirtualTensor" in type_.bound
    return any(not isinstance(each, str) and each.name == "VirtualTensor" for each in declared.traits(type_.name))


def _number_kind(generic: str, declared: OpenSignature) -> str | None:
    return next((kind for trait, kind in _NUMBERS.items() if trait in declared.traits(generic)), None)


def _value_kind(type_: types.Type, declared: OpenSignature) -> str | None:
    match type_:
        case types.Scalar():
            return "bool" if type_ is types.BOOL else "float" if type_.is_float else "SymInt"
        case types.Hole():
            return _number_kind(type_.name, declared)
        case types.Tuple() | types.Array() | types.Line():
            kinds = {_value_kind(part, declared) for part in type_.parts}
            return f"{kinds.pop()}[]" if kinds in ({"SymInt"}, {"float"}, {"bool"}) else None
    return "str" if type_ is types.TEXT else None


def require_passable(kernel: str, arguments: Iterable[Argument]) -> None:
    for each in arguments:
        if each.kind is None:
            advice = f'give it when registering, as in `fixed={{"{each.name}": ...}}`'
            if each.is_tile:
                problem = f"`{each.name}` of `{kernel}` is a tile, and nothing says how to bind its tensor"
                raise LaunchError(f"{problem}; register `{kernel}.using(plan=...)`")
            raise UnsupportedError(
                f"`{each.name}` of `{kernel}` is a `{each.written}`, which no operator takes; {advice}"
            )


def schema(name: str, arguments: Mapping[str, Argument], result_count: int) -> str:
    spelled, listed, entries = python_names(arguments), list(arguments.values()), []
    for at, each in enumerate(listed):
        if not each.name.isascii():
            raise UnsupportedError(f"PyTorch cannot spell `{each.name}`; an operator's parameters need ASCII names")
        # All that follows a default needs one. The launch says so if such an argument is missing.
        is_omissible = any(one.has_default for one in listed[: at + 1])
        is_omissible |= all(one.is_option or one.has_default for one in listed[at:])
        kind = f"{each.kind}{f'(a{at}!)' * each.is_mutable}{'?' * (each.is_option or is_omissible)}"
        entries.append(f"{kind} {spelled[each.name]}{'=None' * is_omissible}")
    returned = ", ".join(["Tensor"] * result_count)
    return f"{name}({', '.join(entries)}) -> {returned if result_count == 1 else f'({returned})'}"
