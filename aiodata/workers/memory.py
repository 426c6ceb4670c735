"""The shared memory that one direction of a connection uses: a file without a name, in blocks.

The sender lends a block for each large buffer. The receiver's arrays lie in it, and when the last
of them is gone, the receiver gives it back with its next message. So pages are used again and
again, and yet nothing that is kept is ever overwritten.

The file is mapped in regions that double in size, so any amount takes one descriptor and a few
mappings. The system frees it however its users end, and /dev/shm has no part in it.
"""

import contextlib
import functools
import mmap
import os
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

try:
    import ctypes

    # conda's Pythons lack `os.memfd_create`, so the C library is asked.
    IS_AVAILABLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "memfd_create")
except ImportError:  # a Python that was built without libffi
    IS_AVAILABLE = False

THREAD_NAME = "aiodata pool worker"  # of threads that may outlive a pipeline

Place = tuple[int, int]  # a buffer's offset in the file, and its size
_Release = Callable[[int], object]

_FIRST_REGION_BYTES = 64 << 20
_COPIED_AT_ONCE = 8 << 20  # a copy holds the GIL
_PINNABLE_BYTES = 1 << 20
# Free blocks keep their pages: this many bytes, or a few messages' worth, and briefly any amount.
_WARM_BYTES, _WARM_MESSAGES, _WARM_SECONDS = 32 << 20, 4, 1.0
# Linux's own numbers, which Python may lack.
_MFD_CLOEXEC, _MADV_POPULATE_WRITE, _MREMAP_MAYMOVE_FIXED = 1, 23, 3


def new_file() -> int | None:
    """None if there can be none. The socket still works then."""
    file: int = _libc().memfd_create(b"aiodata", _MFD_CLOEXEC) if IS_AVAILABLE else -1
    return None if file == -1 else file


def _capacity(size: int) -> int:
    """Whole pages, and four sizes for each doubling, so that blocks suit many buffers."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 3, 0))
    return -(-size // step) * step


def _region_at(offset: int) -> tuple[int, int]:
    """The start and the size of the region that has this offset."""
    size = _FIRST_REGION_BYTES << ((offset // _FIRST_REGION_BYTES + 1).bit_length() - 1)
    return size - _FIRST_REGION_BYTES, size


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mremap.argtypes = pointer, size, size, number, pointer
    libc.madvise.argtypes = pointer, size, number
    libc.munmap.argtypes = pointer, size
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    return libc


class Mapping:
    """Python's `mmap` would keep a descriptor open for as long as any array lives."""

    address = -1

    def __init__(self, file: int, start: int, size: int, *, private: bool = False) -> None:
        self._libc, self.start, self.size = _libc(), start, size
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = self._libc.mmap(None, size, access, sharing, file, start)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), "shared memory cannot be mapped")

    def __del__(self) -> None:
        if self.address != -1:
            self._libc.munmap(self.address, self.size)

    def address_of(self, offset: int) -> int:
        return self.address + offset - self.start

    def advise(self, advice: int, offset: int, size: int) -> None:
        self._libc.madvise(self.address_of(offset), size, advice)

    def view(self, offset: int, size: int, release: _Release | None = None) -> memoryview:
        """`release(offset)` is called when the last view of its `obj` goes."""
        window = _window_type(_capacity(size)).from_address(self.address_of(offset))
        window.mapping, window.offset, window.release = self, offset, release
        return memoryview(window).cast("B")[:size]

    def make_private(self, file: int) -> None:
        """Writes stay in this process from now on. Nothing is copied until then."""
        with contextlib.suppress(OSError):  # it stays shared
            new = Mapping(file, self.start, self.size, private=True)
            moving = (new.address, new.size, new.size, _MREMAP_MAYMOVE_FIXED, self.address)
            if self._libc.mremap(*moving) != -1:
                new.address = -1


@functools.cache
def _window_type(size: int) -> Any:
    class Window(ctypes.Array):  # type: ignore[type-arg]
        __slots__ = ("__weakref__", "mapping", "offset", "release")
        _type_, _length_ = ctypes.c_ubyte, size

        offset: int
        release: _Release | None

        def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
            if self.release is not None and not is_exiting():  # by then, globals may be gone
                self.release(self.offset)

    return Window


class _Regions:
    def __init__(self, file: int | None) -> None:
        self._file = -1 if file is None else file  # without one, it acts as if it were closed
        self._mappings: dict[int, Mapping] = {}

    def _mapping_at(self, offset: int) -> Mapping:
        start, size = _region_at(offset)
        if start not in self._mappings:
            self._mappings[start] = Mapping(self._file, start, size)
        return self._mappings[start]

    def _close_file(self) -> None:
        file, self._file = self._file, -1
        if file != -1:
            os.close(file)


class SenderMemory(_Regions):
    """Any thread may use it."""

    def __init__(self, file: int | None) -> None:
        super().__init__(file)
        self._lock = threading.Lock()
        self._end = 0  # of the blocks that there are
        self._capacities: dict[int, int] = {}  # by offset, as are the next three
        self._holders: dict[int, int] = {}  # the receiver and this process may both hold a block
        self._released: deque[int] = deque()  # finalizers add to it, and must take no lock
        self._emptied: list[int] = []  # the receiver has yet to hear of these
        self._unsent: dict[int, int] = {}  # the offsets of what `allocate` gave, by address
        # Free blocks by capacity: with their pages and the time that they came back, and without.
        self._warm: defaultdict[int, deque[tuple[int, float]]] = defaultdict(deque)
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self._warm_bytes = 0

    def allocate(self, size: int) -> memoryview:
        with self._lock:
            mapping, offset = self._take(size)
            self._unsent[mapping.address_of(offset)] = offset
        return mapping.view(offset, size, self._released.append)

    def lend(self, pieces: Sequence[Any], size: int) -> Place:
        """Puts these bytes in a block, unless they are in one. Raises OSError if it cannot."""
        with self._lock:
            if self._unsent and (offset := self._hand_over(pieces, size)) is not None:
                return offset, size
            mapping, offset = self._take(size)
        target, position = mapping.view(offset, size), 0
        for piece in pieces:
            piece = memoryview(piece).cast("B")
            for start in range(0, len(piece), _COPIED_AT_ONCE):
                part = piece[start : start + _COPIED_AT_ONCE]
                target[position : position + len(part)] = part
                position += len(part)
        return offset, size

    def _hand_over(self, pieces: Sequence[Any], size: int) -> int | None:
        if len(pieces) > 1 or type(view := pieces[0]) is not memoryview or view.readonly:
            return None
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        offset = self._unsent.get(address)
        if offset is None or self._capacities[offset] != _capacity(size):  # a part would pin it all
            return None
        del self._unsent[address]
        self._holders[offset] += 1
        return offset

    def take_back(self, offsets: Iterable[int]) -> None:
        self._released.extend(offsets)

    def trim(self, message_bytes: int) -> list[int]:
        """Frees the pages of blocks that nobody has needed. Gives the blocks to tell of."""
        with self._lock:
            self._collect()
            most = max(_WARM_BYTES, _WARM_MESSAGES * message_bytes)
            if self._warm_bytes > most:
                long_ago = time.monotonic() - _WARM_SECONDS
                for capacity, blocks in self._warm.items():
                    while blocks and blocks[0][1] < long_ago and self._warm_bytes > most:
                        offset, _ = blocks.popleft()
                        self._mapping_at(offset).advise(mmap.MADV_REMOVE, offset, capacity)
                        self._warm_bytes -= capacity
                        self._cold[capacity].append(offset)
                        self._emptied.append(offset)
            emptied, self._emptied = self._emptied, []
        return emptied

    def _collect(self) -> None:
        if self._file == -1:
            self._released.clear()
        while self._released:
            offset = self._released.popleft()
            self._holders[offset] -= 1
            if not self._holders[offset]:
                self._unsent.pop(self._mapping_at(offset).address_of(offset), None)
                self._warm[self._capacities[offset]].append((offset, time.monotonic()))
                self._warm_bytes += self._capacities[offset]

    def _take(self, size: int) -> tuple[Mapping, int]:
        self._collect()
        capacity = _capacity(size)
        if warm := self._warm[capacity]:
            offset, _ = warm.pop()
            self._warm_bytes -= capacity
        else:
            offset = cold.pop() if (cold := self._cold[capacity]) else self._grow(capacity)
            # One call costs far less than a fault for each page.
            self._mapping_at(offset).advise(_MADV_POPULATE_WRITE, offset, capacity)
        self._holders[offset] = 1
        return self._mapping_at(offset), offset

    def _grow(self, capacity: int) -> int:
        offset = self._end
        while offset + capacity > (region_end := sum(_region_at(offset))):
            offset = region_end
        if _region_at(offset)[0] not in self._mappings:
            os.ftruncate(self._file, region_end)
            self._mapping_at(offset)
        self._end, self._capacities[offset] = offset + capacity, capacity
        return offset

    def close(self) -> None:
        """From now on `allocate` and `lend` raise OSError. The receiver frees the pages."""
        with self._lock:
            self._close_file()
            for table in (self._mappings, self._warm, self._cold, self._unsent):
                table.clear()
            self._warm_bytes = 0

    def disown(self) -> None:
        """In a forked child."""
        self._lock = threading.Lock()
        self.close()


class Block:
    """A large block that has arrived. Until `retired` is done, its pages stay the same ones.

    So they may be pinned for a device. The callbacks of `retired` run before they change.
    """

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.arrivals = 0
        self.retired: Future[None] = Future()


_blocks: dict[int, Block] = {}  # by address


def block_at(address: int) -> Block | None:
    return _blocks.get(address)


class ReceiverMemory(_Regions):
    """One thread at a time may use it, but arrays may be dropped on any."""

    def __init__(self, file: int | None) -> None:
        super().__init__(file)
        self._held: dict[int, tuple[int, weakref.ref[Any]]] = {}  # capacity and window, by offset
        self._released: deque[int] = deque()
        self._blocks: dict[int, Block] = {}  # by offset
        self._whole: Mapping | None = None  # once closed, pages are freed through this
        _receivers.add(self)

    def view(self, offset: int, size: int) -> memoryview:
        mapping, capacity = self._mapping_at(offset), _capacity(size)
        view = mapping.view(offset, size, self._release)
        self._held[offset] = capacity, weakref.ref(view.obj)
        if size >= _PINNABLE_BYTES:
            if (block := self._blocks.get(offset)) is None:
                block = self._blocks[offset] = Block(mapping.address_of(offset), capacity)
                _blocks[block.address] = block
            block.arrivals += 1
        return view

    def _release(self, offset: int) -> None:
        self._released.append(offset)
        if self._whole is not None:
            self._free_released(self._whole)

    def released(self) -> list[int]:
        """The blocks to give back."""
        offsets = [self._released.popleft() for _ in range(len(self._released))]
        for offset in offsets:
            del self._held[offset]
        return offsets

    def retire(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            if (block := self._blocks.pop(offset, None)) is not None:
                del _blocks[block.address]
                block.retired.set_result(None)

    def close(self) -> None:
        """Call it once the sender has stopped. What is kept becomes ordinary, private memory."""
        if self._file == -1:  # also in a forked child, which must not free its parent's pages
            return
        self.retire(list(self._blocks))
        self.released()
        if self._held:
            with contextlib.suppress(OSError):
                self._free_all_but_the_held()
        self._close_privately()

    def _close_privately(self) -> None:
        if self._held and self._file != -1:
            for mapping in self._mappings.values():
                mapping.make_private(self._file)
        self._close_file()

    def _free_all_but_the_held(self) -> None:
        whole, start = Mapping(self._file, 0, os.fstat(self._file).st_size), 0
        for offset in sorted(self._held):
            if offset > start:
                whole.advise(mmap.MADV_REMOVE, start, offset - start)
            start = offset + self._held[offset][0]
        whole.advise(mmap.MADV_REMOVE, start, whole.size - start)
        self._whole = whole
        self._free_released(whole)

    def _free_released(self, whole: Mapping) -> None:
        with contextlib.suppress(IndexError):  # also if another thread was faster
            while True:
                capacity, _ = self._held.pop(offset := self._released.popleft())
                whole.advise(mmap.MADV_REMOVE, offset, capacity)
                # The private mapping may have copies of pages that were written.
                self._mapping_at(offset).advise(mmap.MADV_DONTNEED, offset, capacity)

    def windows(self) -> list[Any]:
        return [window for _, ref in self._held.copy().values() if (window := ref()) is not None]

    def disown(self) -> None:
        """In a forked child, whose arrays must act as copies of its parent's."""
        self._close_privately()
        self._whole = None


# A forked child may use the arrays that it inherits, also after its parent has dropped them. So
# the parent holds them until the child is gone, which it learns from a pipe.

_receivers: weakref.WeakSet[ReceiverMemory] = weakref.WeakSet()
_forking: dict[int, tuple[list[Any], int, int]] = {}  # by thread: the windows, and the pipe


def _before_fork() -> None:
    if windows := [window for memory in list(_receivers) for window in memory.windows()]:
        _forking[threading.get_ident()] = windows, *os.pipe()


def _hold_for_child() -> None:
    def hold() -> None:
        with open(reading, "rb", buffering=0) as pipe:
            pipe.read(1)
        windows.clear()

    if threading.get_ident() in _forking:
        windows, reading, writing = _forking.pop(threading.get_ident())
        os.close(writing)
        threading.Thread(target=hold, name=THREAD_NAME, daemon=True).start()


def _disown_all() -> None:
    for memory in list(_receivers):
        memory.disown()
    _blocks.clear()
    _forking.clear()


if IS_AVAILABLE:
    os.register_at_fork(
        before=_before_fork, after_in_parent=_hold_for_child, after_in_child=_disown_all
    )
