"""Any Module as a scikit-learn estimator, for `Pipeline`, `cross_val_score` and `GridSearchCV`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import tinygrad_ko as tk
from nn import functional, optim
from nn.layers import Linear, ReLU, Sequential
from nn.module import Module
from nn.tables.model import outputs_of
from nn.tables.preparing import centre_and_scale
from nn.training import fit
from nn.training.objective import in_mode
from tinygrad_ko import Array

#: Below this many steps times parameters, with a floor for each step, compiling does not pay.
_COMPILE_WORK, _STEP_OVERHEAD = 5e7, 2e4


class _NetEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        module: Module | Callable[..., Module] | None = None,
        *,
        module_params: Mapping[str, Any] | None = None,
        hidden: Sequence[int] = (100,),
        loss: Callable[..., Any] | None = None,
        optimizer: Callable[..., optim.Optimizer] | None = None,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        epochs: int = 200,
        batch_size: int = 64,
        patience: int | None = None,
        validation_fraction: float = 0.1,
        compile: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.module = module
        self.module_params = module_params
        self.hidden = hidden
        self.loss = loss
        self.optimizer = optimizer
        self.lr = lr
        self.weight_decay = weight_decay
        self.epochs = epochs
        self.batch_size = batch_size
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.compile = compile
        self.random_state = random_state

    def _build(self, inputs: int, outputs: int) -> Module:
        if isinstance(self.module, Module):
            return copy.deepcopy(self.module)
        if self.module is not None:
            return self.module(inputs, outputs, **self.module_params or {})
        module = Sequential()
        for width in np.atleast_1d(self.hidden).tolist():
            module.extend([Linear(inputs, width), ReLU()])
            inputs = width
        return module.append(Linear(inputs, outputs))

    def _train(self, x: Array, t: Array, outputs: int, loss: Callable[..., Any]) -> None:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with tk.random.fork_rng():  # apart from the caller's stream, and from other threads'
            tk.manual_seed(seed)
            module = self._build(x.shape[1], outputs)
            with in_mode(module, training=False):
                shape = outputs_of(module, x[:1]).shape
            if shape != (1, outputs):
                raise ValueError(
                    f"The module must give (rows, {outputs}) for these targets, one column for "
                    f"each class or quantity, but gives {shape} for one row."
                )
            if x.dtype.kind == "f":  # once, and not for each batch
                x = x.astype(next(module.parameters(), x).dtype, copy=False)
            validation = None
            if self.patience is not None:
                x, x_held, t, t_held = train_test_split(
                    x, t, test_size=self.validation_fraction, random_state=seed
                )
                validation = x_held, t_held
            size = sum(parameter.size for parameter in module.parameters()) + _STEP_OVERHEAD
            work = self.epochs * len(x) / min(self.batch_size, 64) * size
            make_optimizer = self.optimizer or optim.AdamW
            self.history_ = fit(
                module,
                (x, t),
                loss=self.loss or loss,
                optimizer=make_optimizer(
                    module.parameters(), lr=self.lr, weight_decay=self.weight_decay
                ),
                epochs=self.epochs,
                batch_size=self.batch_size,
                drop_last=len(x) % self.batch_size == 1 < len(x),  # batch norm needs two rows
                validation=validation,
                patience=self.patience,
                metrics={},
                seed=seed,
                compile=work > _COMPILE_WORK if self.compile is None else self.compile,
                progress=False,
                distributed=False,
            )
        self.module_ = module.eval()

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self, "module_")
        X = validate_data(self, X, reset=False, allow_nd=True)
        # scikit-learn expects a row's result not to depend on its batch, to the input's precision.
        module = self.module_ if X.dtype == np.float32 else copy.deepcopy(self.module_).double()
        return outputs_of(module, X)


class NetClassifier(ClassifierMixin, _NetEstimator):  # type: ignore[misc]
    """A classifier around a Module that maps (rows, ...) to logits, (rows, classes).

    `module` is a Module, of which each `fit` trains a copy; or a function
    `(inputs, outputs, **module_params) -> Module`; or None, for ReLU layers of the sizes `hidden`.
    `optimizer` is a class, by default AdamW. With `patience`, `validation_fraction` of the rows
    decide when to stop. By default, training is compiled if it is long enough to gain by that.
    After `fit`, there are `module_`, `history_` and `classes_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the rows of `X` and their labels, by default with cross-entropy."""
        X, y = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._train(X, codes, len(self.classes_), functional.cross_entropy)
        return self

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        return np.asarray(tk.log_softmax(self._outputs(X)))

    def predict_proba(self, X: Any) -> Array:
        """Each class's probability, (rows, classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row."""
        chosen = self._outputs(X).argmax(axis=1)
        return np.asarray(self.classes_[chosen])


class NetRegressor(RegressorMixin, _NetEstimator):  # type: ignore[misc]
    """A regressor around a Module that maps (rows, ...) to (rows, quantities).

    The arguments are those of `NetClassifier`. The module learns standardised targets, and
    `predict` gives the original units.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the rows of `X` and their targets, by default with the mean squared error."""
        X, y = validate_data(self, X, y, allow_nd=True, multi_output=True, y_numeric=True)
        targets = y.reshape(len(y), -1).astype(float)
        self.centre_, self.scale_ = centre_and_scale(targets)
        self.target_shape_ = y.shape[1:]
        standard = (targets - self.centre_) / self.scale_
        self._train(X, standard, targets.shape[1], functional.mse_loss)
        return self

    def predict(self, X: Any) -> Array:
        """The prediction for each row, shaped like the targets."""
        amounts: Array = self._outputs(X) * self.scale_ + self.centre_
        return amounts.reshape(-1, *self.target_shape_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
