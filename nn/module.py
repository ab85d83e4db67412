"""`Module`, the base of every layer and network, and the `Parameter`s that it learns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn.state import IncompatibleKeys, load_state

__all__ = ["Module", "Parameter"]

Item = TypeVar("Item")
Hook = Callable[..., Any]

_callers: ContextVar[tuple[int, ...]] = ContextVar("callers", default=())


class Parameter(tk.Tensor):
    """A Tensor that a Module learns. Arrays of floats keep their dtype; the rest become float32."""

    def __init__(
        self,
        data: Any,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        if dtype is None and not (hasattr(data, "dtype") and np.dtype(data.dtype).kind == "f"):
            dtype = np.float32
        super().__init__(data, requires_grad, dtype, name)


class Module:
    """A function with state. Subclasses define `forward`, and are called like functions.

    Parameters and modules are plain attributes. They are found by looking, also inside lists,
    tuples and dicts, so there is nothing to register and `super().__init__()` is optional.
    """

    training = True
    _forward_pre_hooks: Sequence[Hook] = ()
    _forward_hooks: Sequence[Hook] = ()
    _is_saved: Mapping[str, bool] = {}  # the name of each buffer, and whether it is persistent

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward() method.")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a {type(value).__name__} in its "
                f"place would be neither trained nor saved. Write `.{name}.data = ...` to change "
                "its values, or assign an nn.Parameter."
            )
        if name in self._is_saved and value is not None:
            value = tk.as_tensor(value)  # anything else would drop out of `state_dict`
        object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks:
            return self._call_with_hooks(args, kwargs)
        return tk.call_in_scope(self, self.forward, *args, **kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in tuple(self._forward_pre_hooks):
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = tk.call_in_scope(self, self.forward, *args, **kwargs)
        for hook in tuple(self._forward_hooks):
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output

    def register_forward_pre_hook(self, hook: Hook) -> tk.HookHandle:
        """Call `hook(module, args)` before each call. A result replaces the arguments."""
        return self._add_hook("_forward_pre_hooks", hook)

    def register_forward_hook(self, hook: Hook) -> tk.HookHandle:
        """Call `hook(module, args, output)` after each call. A result replaces the output."""
        return self._add_hook("_forward_hooks", hook)

    def _add_hook(self, kind: str, hook: Hook) -> tk.HookHandle:
        hooks = vars(self).setdefault(kind, [])
        hooks.append(hook)
        return tk.HookHandle(hooks, hook)

    # Members

    def register_buffer(self, name: str, tensor: tk.Value, persistent: bool = True) -> None:
        """Set an attribute that is state but is not learnt. If `persistent`, it is saved too."""
        self._is_saved = {**self._is_saved, name: persistent}
        setattr(self, name, tensor)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """The same as setting the attribute."""
        setattr(self, name, param)

    def add_module(self, name: str, module: Module | None) -> None:
        """The same as setting the attribute."""
        setattr(self, name, module)

    def _own(self, kind: type[Item]) -> list[tuple[str, Item]]:
        return list(_search(vars(self).items(), kind, ()))

    def _own_buffers(self) -> list[tuple[str, tk.Tensor]]:
        buffers = ((name, getattr(self, name, None)) for name in self._is_saved)
        return [(name, buffer) for name, buffer in buffers if isinstance(buffer, tk.Tensor)]

    def _walk(self, prefix: str, seen: set[int], aliases: bool) -> Iterator[tuple[str, Module]]:
        """Each module once or, with `aliases`, by every path that does not lead back up."""
        seen.add(id(self))
        yield prefix, self
        for name, child in self._own(Module):
            if id(child) not in seen:
                yield from child._walk(_joined(prefix, name), seen, aliases)
        if aliases:
            seen.remove(id(self))

    def _gather(
        self, own: Callable[[Module], Iterable[tuple[str, Item]]], prefix: str, recurse: bool
    ) -> Iterator[tuple[str, Item]]:
        modules = self.named_modules(prefix) if recurse else [(prefix, self)]
        return _distinct(
            (_joined(path, name), item) for path, module in modules for name, item in own(module)
        )

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules that this one holds directly."""
        return _distinct(self._own(Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once."""
        return self._walk(prefix, set(), aliases=False)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its first name, such as `encoder.0.weight`."""
        return self._gather(lambda module: module._own(Parameter), prefix, recurse)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, tk.Tensor]]:
        """Each buffer once, under its first name."""
        return self._gather(Module._own_buffers, prefix, recurse)

    def children(self) -> Iterator[Module]:
        """`named_children` without the names."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """`named_modules` without the names."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """`named_parameters` without the names."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[tk.Tensor]:
        """`named_buffers` without the names."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path, such as `encoder.0`."""
        for path, module in self._walk("", set(), aliases=True):
            if path == target:
                return module
        raise AttributeError(f"{type(self).__name__} has no module named {target!r}.")

    # State

    def _own_state(self) -> list[tuple[str, tk.Tensor]]:
        saved = [(name, buffer) for name, buffer in self._own_buffers() if self._is_saved[name]]
        return [*self._own(Parameter), *saved]

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, tk.Tensor]:
        """Snapshots of the parameters and persistent buffers; with `keep_vars`, the very Tensors.

        Further training does not change a snapshot, but a write to it reaches the module.
        A tied weight stands under each of its names.
        """
        tensors = {
            prefix + _joined(path, name): tensor
            for path, module in self._walk("", set(), aliases=True)
            for name, tensor in module._own_state()
        }
        if keep_vars:
            return tensors
        snapshots = {tensor: tk.snapshot(tensor) for tensor in tensors.values()}
        return {name: snapshots[tensor] for name, tensor in tensors.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Take the values of Tensors or arrays: all of them or, with an error that says why, none.

        One name of a tied weight is enough. Unless `strict`, names may be missing or unknown.
        """
        return load_state(self.state_dict(keep_vars=True), state_dict, strict, type(self).__name__)

    # Changes to every member

    def _each_child(self, action: Callable[[Module], object]) -> None:
        """Recurse through a method that subclasses may override, but never back up to a parent."""
        token = _callers.set((*_callers.get(), id(self)))
        try:
            for child in self.children():
                if id(child) not in _callers.get():
                    action(child)
        finally:
            _callers.reset(token)

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch normalisation to training, or with False to evaluation."""
        self.training = mode
        self._each_child(lambda child: child.train(mode))
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on each module, children before their parent."""
        self._each_child(lambda child: child.apply(fn))
        fn(self)
        return self

    def zero_grad(self) -> None:
        """Forget the gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def to(self, dtype: DTypeLike) -> Self:
        """Cast the floating-point parameters and buffers in place. `to("cpu")` does nothing."""
        if isinstance(dtype, str) and dtype == "cpu":
            return self
        if isinstance(dtype, str) and dtype not in np.sctypeDict or np.dtype(dtype).kind != "f":
            raise TypeError(f'A module moves to a floating-point dtype or "cpu", not to {dtype!r}.')
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.dtype.kind == "f":
                tensor.cast_(dtype)
        return self

    def cpu(self) -> Self:
        """The module itself: there is no other device."""
        return self

    def double(self) -> Self:
        """`to(np.float64)`."""
        return self.to(np.float64)

    def float(self) -> Self:
        """`to(np.float32)`."""
        return self.to(np.float32)

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the public attributes that are plain data."""
        return ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if _is_setting(value) and name != "training" and not name.startswith("_")
        )

    def __repr__(self) -> str:
        return self._describe(())

    def _describe(self, above: tuple[int, ...]) -> str:
        above, settings = (*above, id(self)), self.extra_repr()
        children = [(name, child) for name, child in self._own(Module) if id(child) not in above]
        if not children:
            return f"{type(self).__name__}({settings})"
        lines = [settings] if settings else []
        lines += [f"({name}): {child._describe(above)}" for name, child in children]
        return "\n".join([f"{type(self).__name__}(", *lines]).replace("\n", "\n  ") + "\n)"


def _search(
    items: Iterable[tuple[Any, Any]], kind: type[Item], above: tuple[int, ...]
) -> Iterator[tuple[str, Item]]:
    """The values of type `kind` among `items` and in their containers, with dotted names."""
    for key, value in items:
        if isinstance(value, kind):
            yield str(key), value
        elif isinstance(value, list | tuple | dict) and id(value) not in above:
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            for name, found in _search(inner, kind, (*above, id(value))):
                yield f"{key}.{name}", found


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return len(value) <= 8 and all(map(_is_setting, value))
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 40)
