"""Module and Parameter."""
