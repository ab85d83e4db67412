"""The machine that code is generated for."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

#: A server's last cache is larger, but serves many cores.
_MOST_CACHE_BYTES = 32 << 20


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    #: The sizes of the data caches. The defaults serve where the system does not report them.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 16 << 20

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

    def cycles_per_byte(self, resident_bytes: float, threads: int) -> float:
        """What one core pays, beyond its instructions, for data among so many bytes per thread."""
        # The chance of a miss grows with the share of a cache that the data takes.
        l2_misses = min(resident_bytes / (2 * self.l2_bytes), 1)
        l3_misses = min(resident_bytes * threads / self.l3_bytes, 1)
        return l2_misses / 48 + l3_misses / 10


@functools.cache
def _vector_bytes(features: str) -> int:
    enabled = features.split(",")
    return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16


def _cache_sizes() -> dict[str, int]:
    """Those that the system reports, which only Linux does in files."""
    sizes = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        kibibytes = int(size.read_text().strip().removesuffix("K"))
        if kind != "Instruction" and level in "123" and kibibytes:
            sizes[f"l{level}_bytes"] = min(kibibytes << 10, _MOST_CACHE_BYTES)
    return sizes


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, **_cache_sizes())
