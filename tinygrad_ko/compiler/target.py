"""The machine that code is generated for."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return _vector_bytes(self.features)

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


@functools.cache
def _vector_bytes(features: str) -> int:
    enabled = features.split(",")
    return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
