"""`Module`, the base of every layer and network, and the `Parameter`s that it learns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar

import numpy as np

import tinygrad_ko as tk
from nn.hooks import Hook, WatchedCall
from nn.parameter import Buffer, Parameter, adapt, adaptable
from nn.state import IncompatibleKeys, load_state

__all__ = ["Buffer", "Module", "Parameter"]

Item = TypeVar("Item")

_callers: ContextVar[tuple[int, ...]] = ContextVar("callers", default=())


class Module:
    """A function with state. Subclasses define `forward`, and are called like functions.

    Parameters and modules are plain attributes. They are found by looking, also inside lists,
    tuples and dicts, so there is nothing to register and `super().__init__()` is optional.

    >>> class Scaled(nn.Module):
    ...     def __init__(self):
    ...         self.linear = nn.Linear(4, 2)
    ...         self.gain = nn.Parameter(1.0)
    ...     def forward(self, x):
    ...         return self.gain * self.linear(x)
    >>> model = Scaled()
    >>> model(tk.ones(5, 4)).shape, [name for name, _ in model.named_parameters()]
    ((5, 2), ['gain', 'linear.weight', 'linear.bias'])
    """

    training = True
    _forward_pre_hooks: Sequence[Hook] = ()
    _forward_hooks: Sequence[Hook] = ()
    _backward_pre_hooks: Sequence[Hook] = ()
    _backward_hooks: Sequence[Hook] = ()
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
        if isinstance(value, Buffer) and name not in self._is_saved:
            self._is_saved = {**self._is_saved, name: value.persistent}
        if name in self._is_saved and value is not None:
            value = tk.as_state(value)  # anything else would drop out of `state_dict`
        object.__setattr__(self, name, value)
        if adaptable and isinstance(value, Module | Parameter | list | tuple | dict):
            adapt(self._all_parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if (
                self._forward_hooks
                or self._forward_pre_hooks
                or self._backward_hooks
                or self._backward_pre_hooks
            ):
                return self._call_with_hooks(args, kwargs)
            return tk.call_in_scope(self, self.forward, *args, **kwargs)
        except (ValueError, IndexError, TypeError) as error:
            _name_the_layer(error, self)
            raise

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in tuple(self._forward_pre_hooks):
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        watch = None
        if self._backward_hooks or self._backward_pre_hooks:
            watch = WatchedCall(self, self._backward_pre_hooks, self._backward_hooks)
            args = watch.inputs(args)
        output = tk.call_in_scope(self, self.forward, *args, **kwargs)
        for hook in tuple(self._forward_hooks):
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output if watch is None else watch.outputs(output)

    def register_forward_pre_hook(self, hook: Hook) -> tk.HookHandle:
        """Call `hook(module, args)` before each call. A result replaces the arguments."""
        return self._add_hook("_forward_pre_hooks", hook)

    def register_forward_hook(self, hook: Hook) -> tk.HookHandle:
        """Call `hook(module, args, output)` after each call. A result replaces the output.

        >>> layer = nn.Linear(4, 2)
        >>> handle = layer.register_forward_hook(lambda module, args, out: print(out.shape))
        >>> output = layer(tk.ones(5, 4))
        (5, 2)
        >>> handle.remove()
        """
        return self._add_hook("_forward_hooks", hook)

    def register_full_backward_pre_hook(self, hook: Hook) -> tk.HookHandle:
        """Call `hook(module, grad_output)` as the backward pass enters. A result replaces it."""
        return self._add_hook("_backward_pre_hooks", hook)

    def register_full_backward_hook(self, hook: Hook) -> tk.HookHandle:
        """Call `hook(module, grad_input, grad_output)` once the backward pass has gone through.

        These tuples have a gradient, or None, for each positional argument and for each output.
        A result replaces `grad_input`.
        """
        return self._add_hook("_backward_hooks", hook)

    register_backward_hook = register_full_backward_hook

    def _add_hook(self, kind: str, hook: Hook) -> tk.HookHandle:
        hooks = vars(self).setdefault(kind, [])
        hooks.append(hook)
        return tk.HookHandle(hooks, hook)

    # Members

    def register_buffer(self, name: str, tensor: tk.Value, persistent: bool = True) -> None:
        """Set an attribute that is state but is not learnt. If `persistent`, it is saved too.

        >>> layer = nn.Identity()
        >>> layer.register_buffer("steps", tk.tensor(0))
        >>> list(layer.state_dict()), list(layer.parameters())
        (['steps'], [])
        """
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
        if id(self) in seen:  # not asked of each child, which may be `jit`'s wrapper of one
            return
        seen.add(id(self))
        yield prefix, self
        for name, child in self._own(Module):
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
        if adaptable and not tk.is_traced():  # members may have come into a plain list unnoticed
            adapt(self._all_parameters())
        return self._gather(lambda module: module._own(Parameter), prefix, recurse)

    def _all_parameters(self) -> Iterator[Parameter]:
        return (each for _, module in self.named_modules() for _, each in module._own(Parameter))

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
        """Each parameter once, as an optimizer takes them; without `recurse`, only its own.

        >>> sum(p.size for p in nn.Linear(4, 2).parameters())
        10
        """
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

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path, such as `encoder.0.weight`."""
        found = self.state_dict(keep_vars=True).get(target)
        if not isinstance(found, Parameter):
            raise AttributeError(f"{type(self).__name__} has no parameter named {target!r}.")
        return found

    # State

    def _own_state(self) -> list[tuple[str, tk.Tensor]]:
        saved = [(name, buffer) for name, buffer in self._own_buffers() if self._is_saved[name]]
        return [*self._own(Parameter), *saved]

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, tk.Tensor]:
        """Snapshots of the parameters and persistent buffers; with `keep_vars`, the very Tensors.

        Further training does not change a snapshot, but a write to it reaches the module.
        A tied weight stands under each of its names.

        >>> list(nn.Sequential(nn.Linear(4, 2), nn.ReLU()).state_dict())
        ['0.weight', '0.bias']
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

        >>> nn.Linear(2, 1).load_state_dict({"weight": np.ones((1, 2))}, strict=False).missing_keys
        ['bias']
        """
        return load_state(self.state_dict(keep_vars=True), state_dict, strict, type(self).__name__)

    # Changes to every member

    def _each_child(self, action: Callable[[Module], object]) -> None:
        """Recurse through a method that subclasses may override, but never back up to a parent."""
        if id(self) in _callers.get():  # reached again through `jit`'s wrapper
            return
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

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients or, without `set_to_none`, make those that exist zero."""
        for parameter in self.parameters():
            forgets = set_to_none or parameter.grad is None
            parameter.grad = None if forgets else tk.zeros_like(parameter)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def to(self, *targets: Any, **options: Any) -> Self:
        """Cast the floating-point parameters and buffers in place. The device "cpu" does nothing.

        It takes the arguments of `Tensor.to`.

        >>> nn.Linear(2, 1).to(np.float64).weight.dtype
        dtype('float64')
        """
        dtypes = {tk.zeros(0, kind).to(*targets, **options).dtype for kind in ("f4", "f8")}
        if len(dtypes) > 1:  # no dtype was named
            return self
        if (dtype := dtypes.pop()).kind in "biu":
            raise TypeError(f'A module moves to a floating-point dtype or "cpu", not to {dtype}.')
        for tensor in (*self._all_parameters(), *self.buffers()):
            if tensor.is_floating_point():
                tensor.cast_(dtype)
        return self

    def cuda(self, device: object = None) -> Self:
        """An error: there is no device but the CPU."""
        return self.to("cuda")

    def half(self) -> Self:
        """`to(np.float16)`."""
        return self.to(np.float16)

    def bfloat16(self) -> Self:
        """`to(tk.bfloat16)`."""
        return self.to(tk.bfloat16)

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
        if id(self) in above:  # reached again through `jit`'s wrapper
            return "..."
        above, settings = (*above, id(self)), self.extra_repr()
        children = [(name, child) for name, child in self._own(Module) if id(child) not in above]
        if not children:
            return f"{type(self).__name__}({settings})"
        lines = [settings] if settings else []
        lines += [f"({name}): {child._describe(above)}" for name, child in children]
        return "\n".join([f"{type(self).__name__}(", *lines]).replace("\n", "\n  ") + "\n)"


def _name_the_layer(error: Exception, module: Module) -> None:
    """Have an error that leaves `module` say which of the layers below it raised it."""
    inner, message = vars(error).setdefault("_layer", (id(module), str(error)))
    for path, layer in module.named_modules():
        if path and id(layer) == inner:
            settings = "" if any(True for _ in layer.children()) else f"({layer.extra_repr()})"
            place = f"In {type(module).__name__}.{path}: {type(layer).__name__}{settings}"
            if type(error).__str__ is BaseException.__str__:
                error.args = (f"{message}\n{place}",)
            else:  # it words its own message
                error.__notes__ = [place]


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
