"""A function as an ONNX model: trace it, find which lengths vary, and translate op by op."""

from tinygrad_ko.onnx.converting import convert
from tinygrad_ko.onnx.graph import ExportError, Graph, Row, Symbol

__all__ = ["ExportError", "Graph", "Row", "Symbol", "convert"]
