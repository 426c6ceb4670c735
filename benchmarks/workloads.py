"""The work that entrants share, and the checksums that show they did it.

Worker processes import this module, so it imports only what their functions need.
"""

import zlib

import numpy as np


def add_one(x):
    return x + 1


def double(x):
    return x * 2


def is_kept(x):
    return x % 3 != 0


def decode_jpeg(path):
    from PIL import Image

    with Image.open(path) as image:
        return np.array(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))


def tokenize(x):
    """Pure Python that holds the GIL, sized to take about 65 µs on Python 3.11."""
    tokens = []
    for position in range(128):
        for _ in range(5):
            x = (x * 1103 + position + 12345) % 50021
        tokens.append(x)
    return np.array(tokens, dtype=np.int32)


def sentences(size):
    return [f"{n} " + "the quick brown fox jumps over the lazy dog " * 5 for n in range(size)]


def tokenize_text(text):
    return tokenize(int(text[: text.index(" ")]))


def small_array(x):
    return np.full(16, x, dtype=np.int32)


def large_array(x):
    return np.full(4096, x, dtype=np.int32)


def last_item(array):
    return int(array[-1])


def in_batches(elements, size):
    for start in range(0, len(elements), size):
        yield elements[start : start + size]


def checksum(batches):
    """The number of batches and a CRC of their bytes, so that order and dtype count too."""
    count = crc = 0
    for batch in batches:
        count += 1
        crc = zlib.crc32(batch, crc)
    return count, crc


async def async_checksum(batches):
    count = crc = 0
    async for batch in batches:
        count += 1
        crc = zlib.crc32(batch, crc)
    return count, crc


def fold(numbers):
    """A hash of whole numbers in which their order counts."""
    total = 0
    for number in numbers:
        total = (total * 31 + number + 1) % 1_000_000_007
    return total


async def async_fold(numbers):
    total = 0
    async for number in numbers:
        total = (total * 31 + number + 1) % 1_000_000_007
    return total
