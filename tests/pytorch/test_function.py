"""`torch.autograd`: gradients as values, and `Function` under every transform."""

import numpy as np
import pytest

import tinygrad_ko as tk
from tinygrad_ko import torch

X = np.array([0.5, -1.0, 2.0])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 3 * ctx.scale * x**2, None


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp(), x.argmax(), "label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, grad, _, label):
        return grad * ctx.saved_tensors[0]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.outside = x.abs() > 1
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        grad[ctx.outside] = 0
        return grad


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.numpy())
        return torch.from_numpy(np.sin(x.numpy()))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.detach().numpy() * ctx.slope)


CASES = {
    "saved input": (lambda x: Cube.apply(x, 2.0), 6 * X**2),
    "saved output": (lambda x: Exp.apply(x)[0], np.exp(X)),
    "own rule": (StraightThrough.apply, [1, 1, 0]),
}
TRANSFORMS = {
    "eager": lambda f: tk.grad(lambda x: f(x).sum()),
    "jit": lambda f: tk.jit(tk.grad(lambda x: f(x).sum())),
    "jit inside": lambda f: tk.grad(lambda x, g=tk.jit(f): g(x).sum()),  # noqa: B008
    "vmap": lambda f: tk.vmap(tk.grad(f)),
    "vmap inside": lambda f: tk.grad(lambda x: tk.vmap(f)(x).sum()),
    "checkpoint": lambda f: tk.grad(lambda x: tk.checkpoint(f, x).sum()),
    "forward": lambda f: lambda x: tk.jvp(f, (x,), (np.ones(3),))[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("case", CASES)
def test_the_rule_holds_under_each_transform(case, transform):
    function, expected = CASES[case]
    gradient = TRANSFORMS[transform](function)
    for _ in range(3):
        gradient(X + 4)
    np.testing.assert_allclose(gradient(X), expected)


@pytest.mark.parametrize("case", ["saved input", "saved output"])
def test_second_order_flows_through_what_was_saved(case):
    assert torch.autograd.gradgradcheck(CASES[case][0], (tk.Tensor(X, requires_grad=True),))


def test_gradcheck_names_a_wrong_function():
    class Wrong(Cube):
        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0] ** 2, None

    with pytest.raises(RuntimeError, match="Wrong"):
        torch.autograd.gradcheck(Wrong.apply, (tk.Tensor(X, requires_grad=True), 1.0))


def test_numpy_inside_is_right_to_first_order_and_an_error_beyond():
    assert tk.gradcheck(InNumpy.apply, X)
    with pytest.raises(NotImplementedError, match="InNumpy cannot be differentiated"):
        tk.jvp(InNumpy.apply, (X,), (X,))


def test_outputs_that_have_no_gradient():
    _, index, label = Exp.apply(tk.Tensor(X, requires_grad=True))
    assert (index.item(), index.requires_grad, label) == (2, False, "label")


def test_a_dirty_input_takes_the_functions_place_in_the_graph():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    x = tk.Tensor(X, requires_grad=True)
    y = x * 3
    assert Double.apply(y) is y
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ((6 * X).tolist(), [6] * 3)


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda g: g, "each of the 2 input"), (lambda g: (g[:2], None), r"shape \(2,\) for input 0")],
)
def test_a_backward_that_returns_the_wrong_thing(result, message):
    class Bad(Cube):
        backward = staticmethod(lambda ctx, grad: result(grad))

    with pytest.raises(ValueError, match=message):
        Bad.apply(tk.Tensor(X, requires_grad=True), 1.0).sum().backward()


def test_grad_of_several_outputs_and_unused_inputs():
    x, unused = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    outputs, seeds = [x * 3, x.sum()], [torch.tensor([1.0, 2.0]), None]
    grad, missing = torch.autograd.grad(outputs, [x, unused], seeds, allow_unused=True)
    assert (grad.tolist(), missing) == ([4, 7], None)
    with pytest.raises(RuntimeError, match="input 1"):
        torch.autograd.grad(x.sum(), [x, unused])
    torch.autograd.backward(outputs, seeds)
    assert x.grad.tolist() == [4, 7]
