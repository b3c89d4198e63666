"""Tells glibc's allocator what to do with freed memory, for the rest of this process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step faults it in again.

    The process then stays at its peak size.
    """
    _set(_M_MMAP_MAX, 0)
    _set(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """glibc comes to keep tensors of up to 32 MB, and their holes add up to most of a model."""
    _set(_M_MMAP_THRESHOLD, 2**20)


def return_only_large_blocks() -> None:
    """For threads that drop large tables, and take a megabyte or two many times a second."""
    _set(_M_MMAP_THRESHOLD, 2**22)
    _set(_M_TRIM_THRESHOLD, 2**24)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
