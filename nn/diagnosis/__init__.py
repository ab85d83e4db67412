"""Looking inside a network before training it."""

from nn.diagnosis.measuring import diagnose
from nn.diagnosis.report import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
