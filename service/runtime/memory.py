"""Keeps the memory of decoded images bounded, and gives it back."""

import asyncio
import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Budget:
    """Bytes that are lent in the order asked for, so that a large loan is never overtaken."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._first_in_line = asyncio.Lock()
        self._repaid = asyncio.Event()

    async def borrow(self, size: int) -> None:
        async with self._first_in_line:
            while size > self._free:
                self._repaid.clear()
                await self._repaid.wait()
            self._free -= size

    def repay(self, size: int) -> None:
        self._free += size
        self._repaid.set()


def return_large_blocks_to_the_system() -> None:
    """Left alone, glibc learns to keep image-sized blocks, in a separate heap for each thread."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)
