"""`cubec.torch.register`: a kernel as a PyTorch operator, and its backward kernels as a second one.

The operators go straight to PyTorch's dispatcher. `torch.library.custom_op` would hide from them whether a gradient is
wanted, and it drops the gradient of an operator that only writes in place.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from cubec.compiler.bindings.naming import python_names
from cubec.compiler.errors import LaunchError, UnsupportedError, advice_for
from cubec.runtime import parameters
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.arguments.values import parts_of
from cubec.runtime.arrays import pytorch
from cubec.runtime.autotune.tuned import TunedKernel
from cubec.runtime.devices import recording
from cubec.runtime.torch.schema import Argument, arguments_of, require_passable, schema

AnyKernel = Kernel | TunedKernel
Values = dict[str, Any]
# Makes one result from the arguments.
Maker = Callable[[Values], Any]

_GRADIENT = "grad_"
# An operator lasts as long as its library.
_libraries: list[Any] = []
_current: dict[str, _Operator] = {}


def register(
    name: str,
    kernel: AnyKernel,
    *,
    outputs: Mapping[str, str | Callable[..., Any]] | None = None,
    backward: AnyKernel | Sequence[AnyKernel] = (),
    fixed: Mapping[str, Any] | None = None,
    zeroed: bool = True,
) -> Any:
    """Registers the kernel as the operator `name`, such as "demo::saxpy", and returns that operator.

    `outputs` names the `&mut` parameters that the operator makes and returns. Each has the name of the tensor whose
    shape it takes, or a function that makes it from the arguments that it names. The others are written in place.

    The parameters of `backward` are matched by name: `grad_OUTPUT` is given, `&mut grad_INPUT` is made and returned,
    and any of the kernel's own is saved for it. `fixed` gives what an operator cannot take, such as a struct.
    With `zeroed=False`, new tensors start with any contents, unless they hold atomics.
    """
    pytorch.require_version(str(torch.__version__))
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise LaunchError(f'an operator\'s name is as in "my_project::saxpy", not {parameters.shown(name)}')
    fixed, outputs = _by_name("fixed", fixed), _by_name("outputs", outputs)
    zeroed = parameters.flag("zeroed", zeroed)
    launch = _Launch(kernel, fixed)
    launches = [_Launch(each, fixed) for each in (backward if isinstance(backward, Sequence) else [backward])]
    _require_known("`fixed`", fixed, {each for one in (launch, *launches) for each in one.fixed_names})
    require_passable(kernel.name, launch.arguments.values())
    for one in launches:
        require_passable(one.kernel.name, (each for each in one.arguments.values() if each.is_tile))
    _require_known("`outputs`", outputs, [each.name for each in launch.arguments.values() if each.is_mutable])
    inputs = {each.name: each for each in launch.arguments.values() if each.name not in outputs}
    makers = {each: _maker(launch.arguments[each], how, inputs, zeroed) for each, how in outputs.items()}
    forward = _Operator(name, inputs, makers, [launch])
    forward.gradient = _Gradient(forward, launches, zeroed) if launches else None
    operators = [forward, forward.gradient.operator] if forward.gradient else [forward]
    for each in operators:
        _require_free(each)
    for each in operators:
        _current[each.name] = each
        each.overload = _overload(each.name, each.schema)
    return forward.overload


def _by_name(name: str, given: Any) -> Values:
    if not (given is None or isinstance(given, Mapping)):
        raise parameters.refusal(name, "a dictionary by the kernel's parameters", given)
    return dict(given or {})


def _require_free(operator: _Operator) -> None:
    """A name may be registered again, as in a notebook. Its schema stays, since graphs and callers hold on to it."""
    name, earlier = operator.name, _current.get(operator.name)
    if earlier and earlier.schema != operator.schema:
        raise LaunchError(f"`{name}` is registered as `{earlier.schema}`, and cannot change; choose another name")
    if not earlier and torch._C._jit_get_schemas_for_operator(name):
        raise LaunchError(f"PyTorch already has an operator `{name}`; choose another name")


@functools.cache
def _overload(name: str, schema: str) -> Any:
    namespace, _, short = name.partition("::")
    _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(short, lambda *arguments: _current[name].run(arguments), "CompositeExplicitAutograd")
    library.impl(short, lambda *arguments: _current[name].with_autograd(arguments), "Autograd")
    torch.library.register_fake(name, lambda *arguments: _current[name].run(arguments, is_fake=True), lib=library)
    return getattr(getattr(torch.ops, namespace), short).default


def _require_known(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise LaunchError(f"{owner} cannot name `{name}`; {advice_for(name, known, 'it may name')}")


class _Launch:
    """One kernel of an operator."""

    def __init__(self, kernel: AnyKernel, fixed: Values) -> None:
        every, signature = arguments_of(kernel), kernel._launcher.signature
        if (kernel.kernel if isinstance(kernel, TunedKernel) else kernel)._options.stream is not None:
            advice = "leave that out, and call the operator under `torch.cuda.stream(...)`"
            raise LaunchError(f"`{kernel.name}` is set to a stream, but an operator runs on PyTorch's; {advice}")
        self.kernel, self.fixed_names = kernel, [*signature.names, *signature.generics]
        self.arguments = {name: each for name, each in every.items() if name not in fixed}
        self.fixed = {name: value for name, value in fixed.items() if name in self.fixed_names}
        parts = [(name, part) for name, value in self.fixed.items() for part in parts_of(value)]
        self.fixed_tensors = [(name, part) for name, part in parts if isinstance(part, torch.Tensor)]
        self.fixed_writes = [
            name for name, part in parts if hasattr(part, "__dlpack__") and name in every and every[name].is_mutable
        ]

    def __call__(self, values: Values) -> None:
        given = dict(self.fixed)
        for name, argument in self.arguments.items():
            value = values.get(name)
            if value is not None:
                given[name] = value.contiguous() if argument.is_flat and not argument.is_mutable else value
            elif argument.is_option and not argument.has_default:
                given[name] = None
        self.kernel(**given)


def _like(model: str, result: Argument, zeroed: bool) -> Maker:
    """Contiguous, whatever the model's strides. Its dtype is the model's unless the signature has one."""
    dtype = result.scalar and pytorch.dtype_of(result.scalar)
    make = torch.zeros_like if zeroed or result.is_atomic else torch.empty_like

    def like(values: Values) -> Any:
        if values[model] is None:
            return None
        return make(values[model], dtype=dtype, memory_format=torch.contiguous_format)

    return like


def _maker(result: Argument, how: Any, inputs: Mapping[str, Argument], zeroed: bool) -> Maker:
    owner = f"the entry for `{result.name}` in `outputs`"
    if isinstance(how, str):
        _require_known(owner, [how], [name for name, each in inputs.items() if each.kind == "Tensor"])
        if inputs[how].is_option:
            raise LaunchError(f"{owner} names `{how}`, which may be None")
        return _like(how, result, zeroed)
    if not callable(how):
        raise LaunchError(f"{owner} must be the name of a tensor or a function, not {parameters.shown(how)}")
    sources = {spelled: name for name, spelled in python_names(inputs).items()}
    _require_known(owner, wanted := list(inspect.signature(how).parameters), sources)

    def made(values: Values) -> Any:
        tensor = how(**{name: values[sources[name]] for name in wanted})
        if not isinstance(tensor, torch.Tensor):
            raise LaunchError(f"{owner} must give a tensor, not a {type(tensor).__name__}")
        if any(isinstance(each, torch.Tensor) and torch._C._is_alias_of(each, tensor) for each in values.values()):
            raise LaunchError(f"{owner} must give a new tensor; to write an argument, leave it out of `outputs`")
        return tensor

    return made


def _span(tensor: Any) -> int:
    """The elements from its first to its last."""
    steps = ((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(steps) if tensor.numel() else 0


def _overlap(one: Any, other: Any) -> bool:
    if not torch._C._is_alias_of(one, other):
        return False
    ends = (each.data_ptr() + _span(each) * each.element_size() for each in (one, other))
    return bool(max(one.data_ptr(), other.data_ptr()) < min(ends))


def _copy(tensor: Any) -> Any:
    """With the same strides, which a kernel can see."""
    return tensor.as_strided([_span(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


class _Operator:
    def __init__(
        self, name: str, inputs: dict[str, Argument], makers: dict[str, Maker], launches: list[_Launch]
    ) -> None:
        self.name, self.inputs, self.makers, self.launches = name, inputs, makers, launches
        self.schema = schema(name.partition("::")[2], inputs, len(makers))
        self.written = [name for name, each in inputs.items() if each.is_mutable]
        self.read = [name for name, each in inputs.items() if each.kind == "Tensor" and not each.is_mutable]
        self.overload: Any = None
        self.gradient: _Gradient | None = None

    def values(self, arguments: Sequence[Any]) -> Values:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return dict.fromkeys(self.inputs) | dict(zip(self.inputs, arguments, strict=False))

    def run(self, arguments: Sequence[Any], is_fake: bool = False) -> Any:
        values = self.values(arguments)
        if not is_fake and recording.current():
            reason = "PyTorch may clear or copy its tensors, which a recording would leave out"
            raise LaunchError(f"the operator `{self.name}` cannot be recorded, since {reason}; launch its kernel")
        if is_fake and (hidden := [name for launch in self.launches for name in launch.fixed_writes]):
            advice = "make it an argument, or one of `outputs`"
            raise UnsupportedError(f"`{hidden[0]}` is written, which a compiler cannot see in `fixed`; {advice}")
        for name, make in self.makers.items():
            values[name] = make(values)
        if self.written and not is_fake:
            values |= self._copies_of_overwritten(values)
        for launch in () if is_fake else self.launches:
            launch(values)
        # A schema has no optional results, so an empty tensor stands for the gradient of a None.
        results = tuple([torch.empty(0) if values[name] is None else values[name] for name in self.makers])
        return results[0] if len(results) == 1 else results or None

    def _copies_of_overwritten(self, values: Values) -> Values:
        """To Inductor, an operator reads before it writes. So it may turn `f(x.clone(), x)` into `f(x, x)`."""
        written = [tensor for name in self.written if (tensor := values[name]) is not None]
        return {
            name: _copy(tensor)
            for name in self.read
            if (tensor := values[name]) is not None and any(_overlap(tensor, each) for each in written)
        }

    def without_gradient(self, arguments: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)

    def with_autograd(self, arguments: Sequence[Any]) -> Any:
        for name, tensor in self.launches[0].fixed_tensors:
            pytorch.require_no_gradient(name, tensor, "`fixed`", "make it an argument")
        if torch.autograd.forward_ad._current_level >= 0:
            for name, value in self.values(arguments).items():
                if isinstance(value, torch.Tensor) and pytorch.has_tangent(value):
                    raise UnsupportedError(f"`{name}` has a tangent, and `{self.name}` gives no forward-mode gradient")
        if not (torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments)):
            return self.without_gradient(arguments)
        values, gradient = self.values(arguments), self.gradient
        for name, value in values.items():
            if getattr(value, "requires_grad", False) and not (gradient and name in gradient.gives):
                advice = "pass `.detach()`, call it under `torch.no_grad()`, or register a backward kernel that does"
                raise UnsupportedError(f"`{name}` needs a gradient, which `{self.name}` does not give; {advice}")
        assert gradient
        return gradient.function.apply(*values.values())


class _Gradient:
    """The backward kernels of an operator, and what autograd saves for them."""

    def __init__(self, forward: _Operator, launches: list[_Launch], zeroed: bool) -> None:
        self.forward, own = forward, forward.launches[0].arguments
        if written := forward.written:
            raise LaunchError(f"an operator with a gradient cannot write `{written[0]}` in place; put it in `outputs`")
        incoming = {_GRADIENT + name: own[name] for name in forward.makers}
        inputs: dict[str, Argument] = {}
        makers: dict[str, Maker] = {}
        if clash := incoming.keys() & own.keys():
            raise LaunchError(f"`{min(clash)}` would name both a parameter and a gradient; rename the parameter")
        for launch in launches:
            owner = f"the backward kernel `{launch.kernel.name}`"
            for name, each in launch.arguments.items():
                if each.is_mutable:
                    _require_known(f"a `&mut` of {owner}", [name], [_GRADIENT + read for read in forward.read])
                    model = name.removeprefix(_GRADIENT)
                    # A kernel that follows may add to what an earlier one wrote.
                    makers.setdefault(name, _like(model, each, zeroed))
                elif name not in makers and (name in own or not each.has_default):
                    _require_known(owner, [name], [*incoming, *own])
                    inputs[name] = (own | incoming)[name]._replace(name=name, is_mutable=False)
        self.gives = [name.removeprefix(_GRADIENT) for name in makers]
        # These give only their shapes, so they are not kept alive until the backward pass.
        self.models = [name for name in self.gives if name not in inputs]
        self.saved = [name for name in inputs if name in own]
        inputs |= {name: own[name] for name in self.models}
        self.takes = [name for name in forward.makers if _GRADIENT + name in inputs]
        if not (self.gives and self.takes):
            raise LaunchError("`backward` must read `grad_` of one of `outputs`, and write `grad_` of an input")
        self.operator = _Operator(f"{forward.name}_backward", inputs, makers, launches)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.function: Any = type(forward.name.replace("::", "_"), (torch.autograd.Function,), methods)

    def _forward(self, context: Any, *arguments: Any) -> Any:
        returned = self.forward.without_gradient(arguments)
        results = _named(self.forward.makers, returned)
        context.mark_non_differentiable(*(tensor for name, tensor in results.items() if name not in self.takes))
        values = self.forward.values(arguments) | results
        context.names = [name for name in self.saved if isinstance(values[name], torch.Tensor)]
        context.others = {name: values[name] for name in self.saved if name not in context.names}
        context.models = {
            name: (each.shape, each.dtype, each.device) for name in self.models if (each := values[name]) is not None
        }
        context.save_for_backward(*(values[name] for name in context.names))
        return returned

    def _backward(self, context: Any, *gradients: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(f"`{self.forward.name}` has no second gradient, which `create_graph=True` asks for")
        values = {_GRADIENT + name: each for name, each in zip(self.forward.makers, gradients, strict=True)}
        values |= context.others | dict(zip(context.names, context.saved_tensors, strict=True))
        for name, (shape, dtype, device) in context.models.items():
            values[name] = torch.empty((), dtype=dtype, device=device).expand(shape)
        returned = self.operator.overload(*(values.get(name) for name in self.operator.inputs))
        results = _named(self.gives, returned)
        wanted = zip(self.forward.inputs, context.needs_input_grad, strict=True)
        return tuple([results[name] if is_wanted else None for name, is_wanted in wanted])


def _named(names: Collection[str], returned: Any) -> Values:
    return dict(zip(names, [returned] if len(names) == 1 else returned, strict=True))
