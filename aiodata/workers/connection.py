"""Messages both ways between two processes."""

import contextlib
import marshal
import os
import selectors
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from aiodata.workers import messages
from aiodata.workers.errors import ConnectionClosed
from aiodata.workers.memory import Place, ReceiverMemory, SenderMemory

# A frame is these two lengths, a header, and the bytes that are not in shared memory.
_LENGTHS = struct.Struct("<IQ")
_READ_BYTES = 120 << 10  # glibc would map a larger buffer anew for each read
_INLINE_PICKLE_BYTES = 32 << 10
_BRIEF_COPY_BYTES = 8 << 20  # more would hold up the event loop
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a command-line program may let it kill


class Hangup(ConnectionClosed):
    """The socket was closed without a last frame."""


class _Message:
    """Unpickled once, also if a wait for that was cancelled."""

    def __init__(self, parts: list[Any], definitions: messages.Definitions) -> None:
        self.is_long = len(parts[0]) > messages.LONG_BYTES
        self._parts, self._definitions, self._loading = parts, definitions, threading.Lock()

    def load(self) -> Any:
        with self._loading:
            if parts := self._parts:
                self._value = messages.loads(parts[0], parts[1:], self._definitions)
                self._parts = []
        return self._value


class Connection:
    """Works on asyncio, uvloop and trio, or without a loop through the `_blocking` methods.

    One task may send while another receives. Whatever can be pickled is a message, and messages
    arrive in order. Large arrays, CPU tensors and Arrow buffers arrive in shared memory, without a
    copy. They are the receiver's own, to change and to keep.

    Nothing here limits how far a sender gets ahead, so the receiver should ask for what it wants.
    Those requests also carry back the memory of the arrays that it has dropped.
    """

    def __init__(
        self,
        link: socket.socket,
        outgoing: int | None,
        incoming: int | None,
        definitions: messages.Definitions,
    ) -> None:
        self._socket = link
        self._outgoing, self._incoming = SenderMemory(outgoing), ReceiverMemory(incoming)
        self._definitions = definitions
        self._posting = threading.RLock()
        self._unsent = bytearray()
        self._unread = bytearray()
        self._arrived: deque[_Message] = deque()
        self._ending: Exception | None = None  # what is raised once no message is left
        link.setblocking(False)
        _open.add(self)

    # Sending.

    async def send(self, message: Any) -> None:
        """If this is cancelled, the message may still be sent.

        It is dropped if the other end has gone, which `receive` reports.
        """
        from anyio import to_thread, wait_writable  # a plain worker starts sooner without it

        packed = messages.Pickler().pack(message, self._definitions)
        if _size(packed.buffers) + _size(packed.pieces) > _BRIEF_COPY_BYTES:
            await to_thread.run_sync(self._frame, packed)
        else:
            self._frame(packed)
        del packed, message
        while not self._write():
            await wait_writable(self._socket)

    def send_blocking(self, message: Any, *, is_last: bool = False) -> None:
        """The last message tells how the worker's function ended: None, or a `CarriedError`."""
        self._frame(messages.Pickler().pack(message, self._definitions), is_last)
        while not self._write():
            self._wait_blocking(selectors.EVENT_WRITE)

    def allocate(self, size: int) -> memoryview | None:
        """Memory that is sent without a copy, or None. Any thread may ask for it.

        Sending an array over all of it gives that array away: the receiver has the same memory.
        """
        if size >= messages.SMALL_BYTES:
            with contextlib.suppress(OSError):
                return self._outgoing.allocate(size)
        return None

    def _frame(self, packed: messages.Pickler, is_last: bool = False) -> None:
        inline: list[Any] = []
        with self._posting:
            places = [self._place(packed.pieces, _INLINE_PICKLE_BYTES, inline)]
            places += [self._place([buffer], 0, inline) for buffer in packed.buffers]
            lent = sum([place[1] for place in places if isinstance(place, tuple)])
            emptied, released = self._outgoing.trim(lent), self._incoming.released()
            header = marshal.dumps((places, emptied, released, is_last))
            self._unsent += b"".join([_LENGTHS.pack(len(header), _size(inline)), header, *inline])

    def _place(self, pieces: Sequence[Any], most_inline: int, inline: list[Any]) -> Place | int:
        if (size := _size(pieces)) > most_inline:
            with contextlib.suppress(OSError):  # the socket still works
                return self._outgoing.lend(pieces, size)
        inline += pieces
        return size

    def _write(self) -> bool:
        """True once nothing is left to write."""
        with self._posting:
            try:
                if self._unsent:
                    del self._unsent[: self._socket.send(self._unsent, _NO_SIGPIPE)]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent.clear()
            return not self._unsent

    # Receiving.

    async def receive(self) -> Any:
        """The next message. Cancelling this loses nothing.

        After the last one it raises `ConnectionClosed`, or the exception that ended the worker's
        function. A message that cannot be unpickled raises, and is then gone.
        """
        import anyio

        while not self._arrived:
            if self._ending is not None:
                raise self._ending
            await anyio.wait_readable(self._socket)
            self._read()
        if not (message := self._arrived.popleft()).is_long:
            return message.load()
        try:
            return await anyio.to_thread.run_sync(message.load, abandon_on_cancel=True)
        except anyio.get_cancelled_exc_class():
            self._arrived.appendleft(message)
            raise

    def receive_blocking(self, timeout: float | None = None) -> Any:
        """Raises `TimeoutError` if nothing comes for `timeout` seconds."""
        while not self._arrived:
            if self._ending is not None:
                raise self._ending
            self._wait_blocking(selectors.EVENT_READ, timeout)
            self._read()
        return self._arrived.popleft().load()

    @property
    def has_ended(self) -> bool:
        """Tells the end from a message that could not be unpickled."""
        return self._ending is not None and not self._arrived

    def _wait_blocking(self, event: int, timeout: float | None = None) -> None:
        # Unlike the default, these need no descriptor of their own.
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self._socket, event)
            if not selector.select(timeout):
                raise TimeoutError

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._ending = self._ending or Hangup()
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTHS.size:
            header_size, inline_size = _LENGTHS.unpack_from(unread)
            if len(unread) < (end := (start := _LENGTHS.size + header_size) + inline_size):
                break
            self._accept(marshal.loads(unread[_LENGTHS.size : start]), start)
            del unread[:end]

    def _accept(self, header: Any, position: int) -> None:
        places, emptied, released, is_last = header
        self._outgoing.take_back(released)
        self._incoming.retire(emptied)
        parts: list[Any] = []
        for place in places:
            if isinstance(place, int):
                parts.append(self._unread[position : position + place])
                position += place
            else:
                parts.append(self._incoming.view(*place))
        message = _Message(parts, self._definitions)
        if not is_last:
            self._arrived.append(message)
        elif (failure := message.load()) is None:
            self._ending = ConnectionClosed("the worker's function has returned")
        else:
            self._ending = failure.error

    # Ending.

    def hang_up(self) -> None:
        """Wakes whoever waits at either end. Any thread may call it."""
        with self._posting, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Nobody may be waiting on it. Arrays that were received stay as they are."""
        _open.discard(self)
        self._ending = ConnectionClosed("the connection is closed")
        self._arrived.clear()
        with self._posting:
            self._socket.close()
            self._outgoing.close()
            self._incoming.close()
            self._incoming = ReceiverMemory(None)  # the old one ends with the last of its arrays

    def _disown(self) -> None:
        """A forked child must not answer for its parent, or keep the connection open."""
        self._posting = threading.RLock()
        self._outgoing.disown()
        self.close()


def _size(pieces: Sequence[Any]) -> int:
    return sum([memoryview(piece).nbytes for piece in pieces])


_open: weakref.WeakSet[Connection] = weakref.WeakSet()


def _disown_all() -> None:
    for connection in list(_open):
        connection._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
