"""PyTorch's own sample inputs, read from the installed package, give its values and gradients.

Each sample has one of four outcomes. A name counts if all its samples agree, leaving aside the
calls that NumPy reads otherwise, which must be errors. No sample of any name may differ or crash.
"""

import collections
import contextlib
import warnings

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko import torch as ours

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
pytestmark = pytest.mark.slow

AGREES, AMBIGUOUS, REFUSED, DIFFERS, CRASHES = (
    "agrees",
    "ambiguous",
    "refused",
    "DIFFERS",
    "CRASHES",
)
REFUSALS = (TypeError, ValueError, NotImplementedError, np.linalg.LinAlgError)


def converted(value, made):
    """`value` with our Tensors and dtypes. `made` gains each pair of Tensors."""
    if isinstance(value, torch.Tensor):
        if id(value) not in made:
            made[id(value)] = value, tk.Tensor(value.detach().numpy(), value.requires_grad)
        return made[id(value)][1]
    if isinstance(value, torch.dtype):
        return getattr(ours, str(value).removeprefix("torch."))
    if isinstance(value, torch.device | torch.memory_format | torch.layout):
        return ours.device("cpu") if isinstance(value, torch.device) else None
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return nn.utils.rnn.PackedSequence(*converted(tuple(value), made))
    if isinstance(value, dict):
        return {key: converted(item, made) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(converted(x, made) for x in value)
    if isinstance(value, torch.nn.Module):
        raise TypeError("The sample holds one of PyTorch's modules.")
    if getattr(value, "__module__", "").startswith("torch") and callable(value):
        return getattr(nn.functional, value.__name__)
    return value


def as_leaves(value):
    """`value` with new leaves, so that the gradient for one does not pass through another."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        return {key: as_leaves(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_leaves, value))
    return value


def flat(result):
    if isinstance(result, list | tuple | nn.utils.rnn.PackedSequence):
        return [leaf for item in result for leaf in flat(item)]
    return [] if result is None else [result]


def assert_same(mine, theirs, values=True):
    if not isinstance(theirs, torch.Tensor):
        assert mine == theirs
        return
    if theirs.dtype == torch.bfloat16:  # which PyTorch cannot hand to NumPy
        assert mine.dtype == tk.bfloat16
        mine, theirs = mine.float(), theirs.float()
    mine, theirs = tk.as_tensor(mine).detach().numpy(), theirs.detach().resolve_conj().numpy()
    assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
    tolerance = 1e-7 if theirs.dtype in (np.float64, np.complex128) else 1e-4
    if values:
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance)


def assert_same_gradients(results, expected, pairs):
    total, their_total = 0, 0
    for mine, theirs in zip(results, expected, strict=True):
        if getattr(theirs, "requires_grad", False):
            weights = np.cos(np.arange(1.0, 1 + theirs.numel())).reshape(theirs.shape)
            weights = weights * (1 + 2j) if theirs.is_complex() else weights
            their_total = their_total + (theirs * torch.tensor(weights)).sum().real
            total = total + (mine * weights).sum().real
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs or not isinstance(their_total, torch.Tensor):
        return
    try:
        grads = torch.autograd.grad(their_total, [pair[0] for pair in pairs], allow_unused=True)
    except RuntimeError:  # PyTorch has no derivative here
        return
    if total.requires_grad:
        total.backward()
    for (theirs, mine), grad in zip(pairs, grads, strict=True):
        grad = torch.zeros_like(theirs) if grad is None else grad
        found = tk.zeros_like(mine) if mine.grad is None else mine.grad
        defined = grad.isfinite()  # where PyTorch has 0 * inf, a zero gradient wins here
        assert_same(tk.where(defined.numpy(), found, 0), grad.where(defined, 0))


def outcome(their_call, our_call, arguments, pairs=()):
    """Compare the two on `(args, kwargs)`. None if PyTorch itself refuses them."""
    made, (args, kwargs) = {}, as_leaves(arguments)
    try:
        my_args, my_kwargs = converted((args, kwargs), made)
    except (TypeError, AttributeError) as error:
        return REFUSED, error
    try:
        expected = flat(their_call(*args, **kwargs))
    except Exception:
        return None, None
    state = tk.get_rng_state()
    try:
        results = flat(our_call(*my_args, **my_kwargs))
    except REFUSALS as error:
        return AMBIGUOUS if "As in NumPy:" in str(error) else REFUSED, error
    except Exception as error:
        return CRASHES, error
    is_random = bool(state != tk.get_rng_state())  # then only shapes and dtypes can agree
    try:
        assert len(results) == len(expected)
        for mine, theirs in zip(results, expected, strict=True):
            assert_same(mine, theirs, values=not is_random)
        if not is_random:
            assert_same_gradients(results, expected, [*made.values(), *pairs])
    except AssertionError as error:
        return DIFFERS, error
    except Exception as error:
        return CRASHES, error
    return AGREES, None


def brief(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype)[6:]}{list(value.shape)}"
    if isinstance(value, dict):
        return {key: brief(item) for key, item in value.items()}
    return [brief(item) for item in value] if isinstance(value, list | tuple) else value


class Tally:
    def __init__(self):
        self.outcomes = collections.defaultdict(lambda: collections.defaultdict(list))

    def add(self, name, result, *sample):
        kind, error = result
        if kind is not None:
            self.outcomes[name][kind].append(f"{brief(sample)}: {' '.join(str(error).split())}")

    def check(self, least):
        found = self.outcomes
        counted = [
            x for x in found if AGREES in found[x] and found[x].keys() <= {AGREES, AMBIGUOUS}
        ]
        lines = {
            kind: [
                f"{name} {kind} {len(kinds[kind])} of {sum(map(len, kinds.values()))}: "
                + kinds[kind][0][:400]
                for name, kinds in found.items()
                if kind in kinds
            ]
            for kind in (REFUSED, DIFFERS, CRASHES)
        }
        print(f"{len(counted)} of {len(found)} agree", *sum(lines.values(), []), sep="\n")
        assert not lines[DIFFERS] + lines[CRASHES]
        assert len(counted) >= least


@pytest.fixture(scope="module")
def databases():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    return op_db, module_db


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def samples(op):
    """The arguments of `op`'s samples, in float64 if it takes that."""
    dtypes = op.supported_dtypes("cpu")
    for dtype in [each for each in (torch.float64, torch.int64, torch.bool) if each in dtypes][:1]:
        tracked = dtype == torch.float64 and op.supports_autograd
        for sample in op.sample_inputs("cpu", dtype, requires_grad=tracked):
            yield (sample.input, *sample.args), sample.kwargs


def lookup(namespace, path):
    with contextlib.suppress(AttributeError):
        for name in path.split("."):
            namespace = getattr(namespace, name)
        return namespace


def is_determined(op):
    """Not unset memory, singular vectors' signs, a subgradient, or two writes to one place."""
    has_vectors = op.name in ("linalg.eigh", "linalg.svd")
    has_repeats = "max_unpool" in op.name and op.variant_test_name != "grad"
    at_a_kink = "subgradients" in op.variant_test_name
    return not ("empty" in op.name or has_vectors or has_repeats or at_a_kink)


def has_numpys_meaning(name, args, kwargs):
    """The calls that keep NumPy's result although PyTorch accepts them too."""
    if name in ("var", "std"):
        return not kwargs and not any(isinstance(arg, bool) for arg in args)
    return name in ("cumsum", "cumprod") and not args[0].ndim


def test_methods(databases):
    tally = Tally()
    for op in databases[0]:
        if op.method_variant is None or not hasattr(tk.Tensor, op.name) or not is_determined(op):
            continue
        for args, kwargs in samples(op):
            if isinstance(args[0], torch.Tensor) and not has_numpys_meaning(op.name, args, kwargs):
                result = outcome(op.method_variant, getattr(tk.Tensor, op.name), (args, kwargs))
                tally.add(op.name, result, args, kwargs)
    tally.check(190)


def test_methods_in_place(databases):
    def on_a_copy(name):
        def call(x, *args, **kwargs):
            target = x.clone()
            return getattr(target, name)(*args, **kwargs), target

        return call

    tally = Tally()
    for op in databases[0]:
        if op.inplace_variant is not None and hasattr(tk.Tensor, name := f"{op.name}_"):
            for arguments in samples(op):
                tally.add(name, outcome(on_a_copy(name), on_a_copy(name), arguments), *arguments)
    tally.check(45)


def test_functions(databases):
    tally = Tally()
    for op in databases[0]:
        mine, theirs = lookup(ours, op.name), lookup(torch, op.name)
        if callable(mine) and not op.name.startswith("nn.") and is_determined(op):
            for arguments in samples(op):
                tally.add(op.name, outcome(theirs, mine, arguments), *arguments)
    tally.check(200)


def on_log_probabilities(ctc_loss):
    """PyTorch's gradient of CTC is that of the loss only once it has passed a log-softmax."""
    return lambda scores, *args, **kwargs: ctc_loss(scores.log_softmax(-1), *args, **kwargs)


def test_functionals(databases):
    tally = Tally()
    for op in databases[0]:
        if op.name.startswith("nn.functional.") and is_determined(op):
            calls = lookup(torch, op.name), lookup(nn, op.name.removeprefix("nn."))
            name = f"{op.name} {op.variant_test_name}".strip()
            for args, kwargs in samples(op) if calls[1] else ():
                if op.name.endswith("embedding_bag"):  # its samples have the weight first
                    args = args[::-1]
                pair = map(on_log_probabilities, calls) if "ctc" in name else calls
                tally.add(name, outcome(*pair, (args, kwargs)), args, kwargs)
    tally.check(70)


def module_outcome(info, sample, training):
    arguments = sample.constructor_input.args, sample.constructor_input.kwargs
    theirs = info.module_cls(*arguments[0], **arguments[1]).double().train(training)
    try:
        args, kwargs = converted(arguments, {})
        mine = getattr(nn, info.module_cls.__name__)(*args, **kwargs).double().train(training)
    except REFUSALS as error:
        return REFUSED, error
    mine.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    parameters = dict(mine.named_parameters())
    pairs = [(x, parameters[name]) for name, x in theirs.named_parameters()]

    def with_state(module):
        call = on_log_probabilities(module) if hasattr(module, "blank") else module
        return lambda *args, **kwargs: (call(*args, **kwargs), list(module.buffers()))

    if getattr(mine, "reduction", None) == "mean" and hasattr(mine, "ignore_index"):
        # Where every label is ignored, PyTorch's mean is NaN and ours is 0.
        theirs.register_forward_hook(lambda module, args, loss: loss.nan_to_num())

    inputs = sample.forward_input.args, sample.forward_input.kwargs
    return outcome(with_state(theirs), with_state(mine), inputs, pairs)


def test_modules(databases):
    tally = Tally()
    for info in databases[1]:
        if not hasattr(nn, name := info.module_cls.__name__):
            continue
        for training in (True, False)[: 1 + info.train_and_eval_differ]:
            torch.manual_seed(0)
            for sample in info.module_inputs_func(info, "cpu", torch.float64, True, training):
                given = sample.constructor_input, sample.forward_input
                result = module_outcome(info, sample, training)
                tally.add(name, result, *[(each.args, each.kwargs) for each in given])
    tally.check(80)
