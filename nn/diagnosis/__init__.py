"""Looking inside a network before training it."""

from nn.diagnosis.measuring import diagnose
from nn.diagnosis.report import Diagnosis
from nn.diagnosis.summary import Summary, summary

__all__ = ["Diagnosis", "Summary", "diagnose", "summary"]
