"""`convert`: from a function and an example to an `onnx.ModelProto`."""

from __future__ import annotations

import importlib.util
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_ko.checking.arguments import named_leaves
from tinygrad_ko.core.tensor import Tensor, raw
from tinygrad_ko.onnx.graph import ExportError, Graph, Row, Symbol, names_used_by
from tinygrad_ko.onnx.tracing import trace
from tinygrad_ko.onnx.translating import Translator
from tinygrad_ko.program.ir import Program, needed_for
from tinygrad_ko.program.lengths import CannotVary, Fit, Sizes

_OPSET, _IR_VERSION = 20, 9
_MAX_BYTES = 2**31 - 2**24  # a protocol buffer holds 2 GiB, the nodes included
_MAX_LENGTHS = 4  # each doubles the number of traces
_FAR = 67  # added to a length, for a trace far from the example
_NO_COMPUTATION = frozenset({"reshape", "broadcast_to", "identity", "transpose", "index"})

#: Axes that vary together, each as the number of an input and of its axis.
Group = tuple[tuple[int, int], ...]


def convert(
    function: Callable[..., Any],
    args: Sequence[Any],
    rows: Mapping[str, Row],
    weights: Mapping[str, Tensor],
    varying: Mapping[str, Sequence[int]] | None = None,
) -> Any:
    """The `onnx.ModelProto` of `function`, whose inputs are the arrays in `args`.

    `rows` add to the table, and `weights` name what is stored. `varying` gives, by input name, the
    axes whose length may change. By default, those are the first axes, as far as they can.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("Exporting needs the onnx package: pip install onnx")
    export = _Export(function, args, rows, weights)
    groups = export.groups(varying)
    try:
        return export.model(groups)
    except _Fixed as failure:
        if varying is not None:
            raise ExportError(f"These axes cannot vary: at another size, {failure}.") from None
    model, kept = export.model([]), list[Group]()
    for group in groups:
        try:
            model, kept = export.model([*kept, group]), [*kept, group]
        except _Fixed as failure:
            if failure.function_ran:  # else the function itself takes no other size
                name, length = export.names[group[0][0]], export.length_of(group)
                warnings.warn(
                    f"The first axis of {name} is fixed at {length}: at another size, {failure}. "
                    "Pass varying= to choose the axes.",
                    stacklevel=3,
                )
    return model


class _Fixed(Exception):
    """Some axes cannot vary."""

    def __init__(self, reason: str, function_ran: bool) -> None:
        super().__init__(reason)
        self.function_ran = function_ran


class _Export:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        rows: Mapping[str, Row],
        weights: Mapping[str, Tensor],
    ) -> None:
        self._function, self._rows, self._weights = function, rows, weights
        paths, self._leaves, self._structure = named_leaves(function, args)
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, Tensor | np.ndarray)]
        if not self._places:
            raise TypeError("Exporting needs an example of each input, as an array or a Tensor.")
        self.names = [_identifier(paths[place]) for place in self._places]
        self._arrays = [raw(self._leaves[place]) for place in self._places]
        self._example, outputs = trace(self._call, self._arrays, weights)
        self._outputs = list(map(_identifier, outputs))

    def _call(self, tensors: list[Tensor]) -> Any:
        given = dict(zip(self._places, tensors, strict=True))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(self._leaves)]
        return self._function(*self._structure.build(leaves))

    def groups(self, varying: Mapping[str, Sequence[int]] | None) -> list[Group]:
        """Axes of different inputs vary together if they have one length in the example."""
        pairs = zip(self.names, self._arrays, strict=True)
        ranks = {name: array.ndim for name, array in pairs}
        chosen = {name: [0] for name in ranks if ranks[name]} if varying is None else varying
        groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for name, axes in chosen.items():
            if name not in ranks or not all(-ranks[name] <= axis < ranks[name] for axis in axes):
                raise ValueError(
                    f"varying: there are no axes {list(axes)} of an input {name!r}. The inputs and "
                    f"their numbers of axes are {ranks}."
                )
            number, repeats = self.names.index(name), list[int]()
            for axis in sorted({axis % ranks[name] for axis in axes}):
                repeats.append(length := self._arrays[number].shape[axis])
                groups.setdefault((length, repeats.count(length)), []).append((number, axis))
        if varying is not None and len(groups) > _MAX_LENGTHS:
            raise ValueError(f"varying: at most {_MAX_LENGTHS} different lengths can vary.")
        return list(map(tuple, groups.values()))[:_MAX_LENGTHS]

    def length_of(self, group: Group) -> int:
        """In the example."""
        number, axis = group[0]
        return int(self._arrays[number].shape[axis])

    def model(self, groups: list[Group]) -> Any:
        """The model in which the lengths of `groups` vary."""
        example, failures = tuple(map(self.length_of, groups)), []
        # Near sizes would not show `n // 8` or `min(n, 20)`, so each length also gets a far one.
        far = {}
        for number, length in enumerate(example):
            sizes = tuple(max(n, 2) for n in example)
            for tried in (length + _FAR, 2 * length + 5):
                with suppress(Exception):  # the function may take no such length
                    sizes = (*sizes[:number], tried, *sizes[number + 1 :])
                    far[sizes] = self._traced(groups, sizes)
                    break
        for base, steps in _corners(example):
            beyond = tuple(n + (3 if step > 0 else -2) for n, step in zip(base, steps, strict=True))
            fit = Fit(base, steps, [beyond] * bool(base) + [*far])
            try:
                programs = [far.get(sizes) or self._traced(groups, sizes) for sizes in fit.sizes]
            except Exception as error:
                failures.append(_Fixed(f"the function raises {error!r}", function_ran=False))
                continue
            try:
                model = self._assembled(groups, fit, programs)
                if _computation(self._example) != _computation(programs[0]):
                    raise CannotVary("the function runs other ops than for the example")
                return model
            except CannotVary as error:
                failures.append(_Fixed(str(error), function_ran=True))
        raise max(failures, key=lambda failure: failure.function_ran)

    def _traced(self, groups: list[Group], sizes: Sizes) -> Program:
        arrays = list(self._arrays)
        if sizes == tuple(map(self.length_of, groups)):
            return self._example
        for group, size in zip(groups, sizes, strict=True):
            for number, axis in group:
                arrays[number] = arrays[number].take(range(size), axis, mode="wrap")
        return trace(self._call, arrays, self._weights)[0]

    def _assembled(self, groups: list[Group], fit: Fit, programs: list[Program]) -> Any:
        import onnx

        axes = [(self.names[number], axis) for (number, axis), *_ in groups]
        graph = Graph(axes)
        inputs = [
            Symbol(
                graph.fresh(name), fit.merged([x.inputs[i].shape for x in programs]), array.dtype
            )
            for i, (name, array) in enumerate(zip(self.names, self._arrays, strict=True))
        ]
        output_names = list(map(graph.fresh, self._outputs))
        names = {id(tensor._array): name for name, tensor in self._weights.items()}
        outputs = Translator(graph, fit, self._rows, names).translate(programs, inputs)
        proto = graph.proto(graph.nodes, inputs, outputs, output_names)
        used = set(itertools.chain.from_iterable(map(names_used_by, proto.node)))
        arrays = {name: array for name, array in graph.arrays.items() if name in used}
        if (size := sum(array.nbytes for array in arrays.values())) > _MAX_BYTES:
            raise ExportError(f"The weights take {size / 2**30:.1f} GiB, and one file holds 2 GiB.")
        opset = onnx.helper.make_opsetid("", _OPSET)
        model = onnx.helper.make_model(
            proto, opset_imports=[opset], ir_version=_IR_VERSION, producer_name="tinygrad_ko"
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
        )
        return model


def _corners(example: Sizes) -> Iterator[tuple[Sizes, Sizes]]:
    """Sizes to trace at, and which way to go from them: a model may take no longer input."""
    base = tuple(max(length, 2) for length in example)  # length 1 broadcasts, so it is special
    yield base, (1,) * len(example)
    if any(length > 3 for length in example):
        yield base, tuple(-1 if length > 3 else 1 for length in example)


def _computation(program: Program) -> list[str]:
    """What a function computes. At length 1, it may rearrange in another way."""
    equations = needed_for(program.outputs, program.equations)
    return [x.op.name for x in equations if x.op.name not in _NO_COMPUTATION]


def _identifier(path: str) -> str:
    """`state_0` for `state[0]`."""
    return re.sub(r"\W+", "_", path).rstrip("_") or "value"
