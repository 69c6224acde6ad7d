"""The limit on a process's open files, of which each connection is one."""

import sys
from contextlib import suppress

if sys.platform != "win32":
    import resource

_WANTED = 65_536
_SELECT_LIMIT = 512  # Of the event loop on Windows.
_RESERVED = 128  # For a worker's own files, and for connections that arrive together.


def raise_descriptor_limit() -> None:
    """The soft limit is often 1,024, for the sake of `select`. Workers inherit the new one."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        with suppress(OSError, ValueError):  # macOS may allow less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def most_connections() -> int:
    if sys.platform == "win32":
        limit = _SELECT_LIMIT
    else:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(limit - _RESERVED, limit // 2)
