"""The cores and the memory that a container allows, by either version of control groups."""

import math
import os
import sys
from pathlib import Path

_CONTROL_GROUP = Path("/sys/fs/cgroup")


def available_cores(group: Path = _CONTROL_GROUP) -> int:
    """The cores that this process may use. onnxruntime's own count ignores a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    version_1 = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    match _numbers(group, "cpu.max") or _numbers(group, *version_1):
        case [quota, period] if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def memory_limit(group: Path = _CONTROL_GROUP) -> int | None:
    """In bytes."""
    limits = _numbers(group, "memory.max") or _numbers(group, "memory/memory.limit_in_bytes")
    return limits[0] if limits else None


def _numbers(group: Path, *files: str) -> list[int]:
    try:
        return [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):  # No control group, or a limit of "max".
        return []
