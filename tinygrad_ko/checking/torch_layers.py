"""Functions, Modules and plain functions of PyTorch, which the caller has already imported."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.checking.arguments import argument_names
from tinygrad_ko.checking.arrays import random_weights
from tinygrad_ko.checking.handwritten import (
    HandwrittenCheck,
    Layer,
    Variable,
    mark_targets,
    refuse_complex,
)
from tinygrad_ko.checking.report import GradcheckReport, listed
from tinygrad_ko.checking.searching import generators_of, name_of, reachable, slots_of
from tinygrad_ko.checking.snapshot import Snapshot
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import dry_run


def is_torch(layer: Any, values: Sequence[Any]) -> bool:
    """Whether `layer`, or any of `values`, belongs to PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if issubclass(_class_of(layer), torch.nn.Module | torch.autograd.Function):
        return True
    return any(isinstance(x, torch.Tensor) for x in trees.flatten(values)[0])


def _class_of(layer: Any) -> Any:
    """The class behind an instance, a class, or a bound method of either."""
    owner = getattr(layer, "__self__", layer)
    return owner if isinstance(owner, type) else type(owner)


def check_torch(
    layer: Any, args: Sequence[Any], settings: dict[str, Any], rtol: float, skip: Collection[str]
) -> GradcheckReport:
    """Check `layer`. If it is a Module that does not pass, look for the submodule at fault."""
    whole = TorchLayer(layer, args, settings)
    report = HandwrittenCheck(whole, rtol, skip).report()
    if report or not isinstance(layer, whole.torch.nn.Module):
        return report
    for name, module, inputs, keywords in whole.submodule_calls():
        part = TorchLayer(module, inputs, keywords, only_marked=True)
        inner = HandwrittenCheck(part, rtol).report() if part.variables else None
        if inner is not None and inner.status == "fail":
            summary = f"in {name} ({type(module).__name__}), {inner.summary}"
            details = (("module", f"{type(layer).__name__}.{name}"), *inner.details)
            inner = replace(inner, summary=summary, details=details, module=name)
            affected = [key for key, status in report.inputs.items() if status == "fail"]
            return replace(inner, inputs=report.inputs).adding("affects", listed(affected))
    return report


class TorchLayer(Layer):
    """Runs in float64 if the code allows that, and otherwise in the dtypes that it was given."""

    def __init__(
        self, layer: Any, args: Sequence[Any], settings: dict[str, Any], only_marked: bool = False
    ) -> None:
        self.torch = torch = sys.modules["torch"]
        self._layer, self.code = layer, (layer, settings)
        self._function, names = self._callable_and_names(layer, len(args))
        leaves, self._structure = trees.flatten((tuple(args), settings))
        self._leaves = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]
        positional, by_keyword = self._structure.children
        pairs = zip([*names, *settings], positional.children + by_keyword.children, strict=True)
        paths = [path for name, tree in pairs for path in tree.paths(name)]
        floats = [i for i, x in enumerate(self._leaves) if self._is_float(x)]
        marked = [i for i in floats if self._leaves[i].requires_grad]
        self._positions = marked if marked or only_marked else floats
        self._generators = generators_of(layer, args, settings)
        holders = reachable([layer, settings, args])
        modules = [x for x in holders if isinstance(x, torch.nn.Module)]
        self._state = Snapshot(modules)
        self._torch_generators = [torch.default_generator]
        self._torch_generators += [x for x in holders if isinstance(x, torch.Generator)]
        self._held = self._tensors_in(modules, holders)
        self._parameters = [x for x in self._held if x.requires_grad and x.is_leaf]
        inputs = [Variable(paths[i], self._array(self._leaves[i])) for i in self._positions]
        self.variables = inputs + [
            Variable(self._held[x], self._array(x)) for x in self._parameters
        ]
        outputs = self._choose_dtype()
        if not marked:
            mark_targets(inputs, outputs)

    def _callable_and_names(self, layer: Any, count: int) -> tuple[Any, list[str]]:
        kind, base = _class_of(layer), self.torch.autograd.Function
        if not issubclass(kind, base):
            return layer, argument_names(layer, count)
        takes_context = kind.setup_context is base.setup_context
        return kind.apply, argument_names(kind, count + takes_context)[takes_context:]

    def _tensors_in(self, modules: list[Any], holders: list[Any]) -> dict[Any, str]:
        """The parameters, buffers and other tensors that the layer can reach, with their names."""
        found: dict[Any, str] = {}
        for module in modules:
            for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
                if tensor not in found:
                    is_layer = module is getattr(self._layer, "__self__", self._layer)
                    prefix = "" if is_layer else name_of(module, holders) or type(module).__name__
                    found[tensor] = f"{prefix}.{name}" if prefix else name
        for slot in (slot for holder in holders for slot in slots_of(holder)):
            if isinstance(slot.value, self.torch.Tensor) and slot.value.is_leaf:
                found.setdefault(slot.value, slot.name)
        given = set(map(id, self._leaves))
        return {tensor: name for tensor, name in found.items() if id(tensor) not in given}

    def _choose_dtype(self) -> list[Array]:
        values = [x.value for x in self.variables]
        for widens, tries_backward in [(True, True), (False, True), (True, False)]:
            self._widens = widens
            with suppress(Exception):  # if no dtype works, the check itself meets the error
                outputs = self.forward(values)
                if tries_backward:
                    self.backward(values, [random_weights(y.shape) for y in outputs])
                return outputs
        self._widens = False
        return self.forward(values)

    def _is_float(self, value: Any) -> bool:
        refuse_complex(isinstance(value, self.torch.Tensor) and value.is_complex())
        return isinstance(value, self.torch.Tensor) and value.is_floating_point()

    def _array(self, tensor: Any) -> Array:
        refuse_complex(tensor.is_complex())
        return np.array(tensor.detach().cpu().to_dense().double().numpy())

    def _copy(self, tensor: Any, value: Array | None = None) -> Any:
        dtype = self.torch.float64 if self._widens and tensor.is_floating_point() else tensor.dtype
        source = tensor.detach() if value is None else self.torch.tensor(value)
        return source.to(tensor.device, dtype, copy=True)

    @contextmanager
    def _running(self, values: list[Array]) -> Iterator[tuple[list[Any], list[Any]]]:
        """Run the forward pass on copies. Gives the variables as tensors, and the outputs."""
        with ExitStack() as stack:
            stack.enter_context(dry_run(self._generators))
            stack.enter_context(self.torch.enable_grad())
            stack.callback(self._state.restore)
            for generator in self._torch_generators:
                stack.callback(generator.set_state, generator.get_state())
            changed = dict(zip(self._parameters, values[len(self._positions) :], strict=True))
            for tensor in self._held:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = self._copy(tensor, changed.get(tensor))
            is_tensor = self.torch.is_tensor
            leaves = [self._copy(x) if is_tensor(x) else x for x in self._leaves]
            inputs = []
            for position, value in zip(self._positions, values, strict=False):
                inputs.append(self._copy(leaves[position], value).requires_grad_())
                leaves[position] = inputs[-1].clone()  # which the layer may write to
            args, settings = self._structure.build(leaves)
            results = trees.flatten(self._function(*args, **settings))[0]
            yield inputs + self._parameters, list(filter(self._is_float, results))

    def forward(self, values: list[Array]) -> list[Array]:
        with self._running(values) as (_, outputs):
            return list(map(self._array, outputs))

    def backward(self, values: list[Array], upstream: list[Array]) -> list[Array | None]:
        with self._running(values) as (variables, outputs):
            pairs = [pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad]
            if not pairs:
                return [None] * len(variables)
            seeds = [self.torch.tensor(dout).to(y) for y, dout in pairs]
            gradients = self.torch.autograd.grad(
                [y for y, _ in pairs], variables, seeds, allow_unused=True
            )
            return [None if x is None else self._array(x) for x in gradients]

    def submodule_calls(self) -> list[tuple[str, Any, Any, dict[str, Any]]]:
        """Each call of a submodule with its arguments. Inner calls come before outer ones."""
        started: list[Any] = []
        calls: list[Any] = []
        names = {module: name for name, module in self._layer.named_modules() if name}

        def copied(value: Any) -> Any:
            if not self.torch.is_tensor(value):
                return value
            return value.detach().clone().requires_grad_(value.requires_grad)

        def start(module: Any, args: Any, keywords: Any) -> None:
            started.append((names[module], module, *trees.map_leaves(copied, (args, keywords))))

        try:
            for module in names:
                module.register_forward_pre_hook(start, with_kwargs=True)
                module.register_forward_hook(lambda *_: calls.append(started.pop()))
            with self._running([x.value for x in self.variables]):
                return calls
        finally:
            self._state.restore()  # which removes the hooks
