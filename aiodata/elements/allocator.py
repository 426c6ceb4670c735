"""A hint for the C library's allocator."""

import functools

import numpy as np


@functools.cache
def keep_freed_memory(size: int) -> None:
    """glibc hands freed memory back to the system, and the next arrays then take page faults.

    It keeps twice as much as the largest block that was ever freed, so this frees a large one.
    """
    np.empty(size // 2, np.uint8)
