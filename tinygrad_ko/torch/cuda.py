"""What a program asks before it chooses a device. There is none but the CPU."""

from __future__ import annotations


def is_available() -> bool:
    """False."""
    return False


def device_count() -> int:
    """0."""
    return 0


def manual_seed(seed: int) -> None:
    """Do nothing, as PyTorch does without a GPU."""


def empty_cache() -> None:
    """Do nothing, as PyTorch does without a GPU."""


manual_seed_all = manual_seed
