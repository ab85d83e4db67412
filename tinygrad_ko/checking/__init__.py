"""Gradient checks and the search for the first NaN."""

from tinygrad_ko.checking.anomaly import AnomalyError, detect_anomaly
from tinygrad_ko.checking.entry import check_layer, gradcheck
from tinygrad_ko.checking.numerical import gradient_descent, numerical_gradient
from tinygrad_ko.checking.report import GradcheckReport

__all__ = [
    "AnomalyError",
    "GradcheckReport",
    "check_layer",
    "detect_anomaly",
    "gradcheck",
    "gradient_descent",
    "numerical_gradient",
]
