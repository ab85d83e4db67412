"""Skips tests for want of another library, and never because an import of our own is broken."""

import importlib

import pytest


def import_tables():
    for library in ("pandas", "sklearn", "openpyxl"):
        pytest.importorskip(library)
    return importlib.import_module("nn.tables")
