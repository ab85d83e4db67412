"""Losses as modules: `loss(prediction, target)`. See their forms in `nn.functional`."""

from __future__ import annotations

from numpy.typing import ArrayLike

from nn import functional as F
from nn.module import Module
from tinygrad_ko import Tensor, Value

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CTCLoss", "CrossEntropyLoss", "GaussianNLLLoss", "HuberLoss",
    "KLDivLoss", "L1Loss", "MSELoss", "NLLLoss", "PoissonNLLLoss", "SmoothL1Loss",
]  # fmt: skip


class Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction


class WeightedLoss(Loss):
    weight: Value

    def __init__(self, weight: Value = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MSELoss(Loss):
    """The mean of `(input - target) ** 2`, for two arrays of one shape.

    `reduction` is "mean", "sum" or "none".

    >>> nn.MSELoss()(tk.tensor([1.0, 2.0]), tk.tensor([1.0, 4.0]))
    Tensor(2.)
    """

    def forward(self, input: Value, target: Value) -> Value:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(Loss):
    """The mean of `abs(input - target)`, for two arrays of one shape.

    >>> nn.L1Loss()(tk.tensor([1.0, 2.0]), tk.tensor([1.0, 4.0]))
    Tensor(1.)
    """

    def forward(self, input: Value, target: Value) -> Value:
        return F.l1_loss(input, target, reduction=self.reduction)


class HuberLoss(Loss):
    """Half the squared error up to `delta`, and growing linearly beyond."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Value, target: Value) -> Value:
        return F.huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(Loss):
    """`HuberLoss` divided by its `delta`, here called `beta`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Value, target: Value) -> Value:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(Loss):
    """The divergence of log-probabilities from target probabilities of the same shape."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Value, target: Value) -> Value:
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(WeightedLoss):
    """Binary cross-entropy of probabilities and targets of one shape.

    loss = -(t * log(p) + (1 - t) * log(1 - p)), times `weight`.

    >>> nn.BCELoss()(tk.tensor([0.5]), tk.tensor([1.0])).round(4)
    Tensor(0.6931)
    """

    def forward(self, input: Value, target: Value) -> Value:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(WeightedLoss):
    """Binary cross-entropy of logits and targets of one shape.

    loss = -(pos_weight * t * log(p) + (1 - t) * log(1 - p)), times `weight`, for p = sigmoid(x).

    >>> nn.BCEWithLogitsLoss()(tk.tensor([0.0]), tk.tensor([1.0])).round(4)
    Tensor(0.6931)
    """

    pos_weight: Value

    def __init__(
        self, weight: Value = None, *, reduction: str = "mean", pos_weight: Value = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Value, target: Value) -> Value:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class NLLLoss(WeightedLoss):
    """The negative log-likelihood of log-probabilities (N, C, ...) and labels (N, ...).

    loss = -input[label], times `weight[label]`. Labels equal to `ignore_index` do not count.

    >>> nn.NLLLoss()(tk.tensor([[-0.1, -2.3]]), tk.tensor([1]))
    Tensor(2.3)
    """

    def __init__(
        self, weight: Value = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Value, target: Value) -> Value:
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(WeightedLoss):
    """Cross-entropy of logits (N, C, ...) and labels (N, ...) or probabilities (N, C, ...).

    loss = -log(softmax(input)[label]), so the model must not end in a softmax. `weight` has a
    factor for each class, labels equal to `ignore_index` do not count, and `label_smoothing` is
    the share of each target that is spread over all classes. `reduction` is "mean",
    "sum" or "none".

    >>> nn.CrossEntropyLoss()(tk.zeros(8, 10), tk.arange(8)).round(4)  # log(10)
    Tensor(2.3026)
    """

    def __init__(
        self,
        weight: Value = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Value, target: Value) -> Value:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class PoissonNLLLoss(Loss):
    """`rate - target * log(rate)`; the input is the rate or, with `log_input`, its logarithm."""

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        *,
        eps: float = 1e-8,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def forward(self, input: ArrayLike, target: ArrayLike) -> Tensor:
        return F.poisson_nll_loss(
            input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(Loss):
    """`loss(mean, target, var)`: `(log(var) + (mean - target) ** 2 / var) / 2`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: ArrayLike, target: ArrayLike, var: ArrayLike) -> Tensor:
        return F.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class CTCLoss(Loss):
    """`loss(log_probs, targets, input_lengths, target_lengths)`. See `functional.ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def forward(
        self,
        log_probs: ArrayLike,
        targets: ArrayLike,
        input_lengths: ArrayLike,
        target_lengths: ArrayLike,
    ) -> Tensor:
        return F.ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
        )
