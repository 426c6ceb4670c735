"""Messages both ways between two processes."""

import contextlib
import marshal
import os
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from aiodata.workers import messages
from aiodata.workers.errors import CarriedError, ConnectionClosed
from aiodata.workers.memory import Place, ReceiverMemory, SenderMemory

# A frame is these two lengths, a header, and the bytes that are not in shared memory.
_LENGTHS = struct.Struct("<IQ")
_READ_BYTES = 120 << 10  # glibc would map a larger buffer anew for each read
_INLINE_PICKLE_BYTES = 32 << 10
_BRIEF_COPY_BYTES = 8 << 20  # more would hold up the event loop, as would a longer pickle
_BRIEF_PICKLE_BYTES = 1 << 20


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
        self._outgoing = None if outgoing is None else SenderMemory(outgoing)
        self._incoming = None if incoming is None else ReceiverMemory(incoming)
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
        packed = messages.Pickler().pack(message, self._definitions)
        if _size(packed.buffers) + _size(packed.pieces) > _BRIEF_COPY_BYTES:
            from anyio import to_thread

            await to_thread.run_sync(self._frame, packed)
        else:
            self._frame(packed)
        del packed, message
        await self.flush()

    def send_blocking(self, message: Any) -> None:
        self.post(message)
        self.flush_blocking()

    def post(self, message: Any) -> None:
        """Pickles a message now, to be written with the next one. So several travel as one."""
        self._frame(messages.Pickler().pack(message, self._definitions))

    async def flush(self) -> None:
        while not self._write():
            from anyio import wait_writable

            await wait_writable(self._socket)

    def flush_blocking(self) -> None:
        while not self._write():
            _wait_blocking(self._socket, writing=True)

    def allocate(self, size: int) -> memoryview | None:
        """Memory that is sent without a copy, or None. Any thread may ask for it.

        Sending an array over all of it gives that array away: the receiver has the same memory.
        """
        if self._outgoing is not None and size >= messages.SMALL_BYTES:
            with contextlib.suppress(OSError):
                return self._outgoing.allocate(size)
        return None

    def _frame(self, packed: messages.Pickler, *, is_last: bool = False) -> None:
        inline: list[Any] = []
        with self._posting:
            places = [self._place(packed.pieces, _INLINE_PICKLE_BYTES, inline)]
            places += [self._place([buffer], 0, inline) for buffer in packed.buffers]
            lent = sum([place[1] for place in places if isinstance(place, tuple)])
            emptied = self._outgoing.trim(lent) if self._outgoing else []
            released = self._incoming.released() if self._incoming else []
            header = marshal.dumps((places, emptied, released, is_last))
            self._unsent += b"".join([_LENGTHS.pack(len(header), _size(inline)), header, *inline])

    def _place(self, pieces: Sequence[Any], most_inline: int, inline: list[Any]) -> Place | int:
        if (size := _size(pieces)) > most_inline and self._outgoing is not None:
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

        After the last one it raises `ConnectionClosed`, the exception that ended the worker's
        function, or `WorkerDied`. A message that cannot be unpickled raises, and is then gone.
        """
        import anyio

        while not self._arrived:
            if self._ending is not None:
                raise await self._explained(self._ending)
            await anyio.wait_readable(self._socket)
            self._read()
        if self._arrived[0].is_long:
            await anyio.to_thread.run_sync(self._arrived[0].load, abandon_on_cancel=True)
        return self._arrived.popleft().result()

    def receive_blocking(self, timeout: float | None = None) -> Any:
        """Raises `TimeoutError` if nothing comes for `timeout` seconds."""
        while not self._arrived:
            if self._ending is not None:
                raise self._explained_blocking(self._ending)
            _wait_blocking(self._socket, timeout=timeout)
            self._read()
        return self._arrived.popleft().result()

    @property
    def has_ended(self) -> bool:
        """Tells the end from a message that could not be unpickled."""
        return self._ending is not None and not self._arrived

    async def _explained(self, ending: Exception) -> Exception:
        return ending

    def _explained_blocking(self, ending: Exception) -> Exception:
        return ending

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
        if self._outgoing is not None:
            self._outgoing.take_back(released)
        if self._incoming is not None:
            self._incoming.retire(emptied)
        parts: list[Any] = []
        for place in places:
            if isinstance(place, int):
                parts.append(self._unread[position : position + place])
                position += place
            else:
                assert self._incoming is not None
                parts.append(self._incoming.view(*place))
        message = _Message(parts, self._definitions)
        if not is_last:
            self._arrived.append(message)
        elif (failure := message.result()) is None:
            self._ending = ConnectionClosed("the worker's function has returned")
        else:
            self._ending = failure.error

    # Ending. `Worker` and the worker's main loop call these.

    def finish(self, error: Exception | None) -> None:
        """Tells the other end how the function ended."""
        failure = None if error is None else CarriedError(error)
        self._frame(messages.Pickler().pack(failure, self._definitions), is_last=True)
        self.flush_blocking()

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
            for memory in (self._outgoing, self._incoming):
                if memory is not None:
                    memory.close()
            self._outgoing = self._incoming = None

    def _disown(self) -> None:
        """A forked child must not answer for its parent, or keep the connection open."""
        self._posting = threading.RLock()
        if self._outgoing is not None:
            self._outgoing.disown()
        self._outgoing = self._incoming = None
        self.close()


class Hangup(ConnectionClosed):
    """The socket was closed without a last frame."""


class _Message:
    """Unpickled once, also if a wait for that was cancelled."""

    __slots__ = ("_definitions", "_error", "_loading", "_parts", "_value", "is_long")

    def __init__(self, parts: list[Any], definitions: messages.Definitions) -> None:
        self.is_long = len(parts[0]) > _BRIEF_PICKLE_BYTES
        self._parts, self._definitions = parts, definitions
        self._loading = threading.Lock()
        self._error: Exception | None = None

    def load(self) -> None:
        with self._loading:
            parts, self._parts = self._parts, []
            try:
                if parts:
                    self._value = messages.loads(parts[0], parts[1:], self._definitions)
            except Exception as error:
                self._error = error

    def result(self) -> Any:
        self.load()
        if self._error is not None:
            raise self._error
        return self._value


_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a command-line program may let it kill


def _size(pieces: Sequence[Any]) -> int:
    return sum([memoryview(piece).nbytes for piece in pieces])


def _wait_blocking(
    link: socket.socket, *, writing: bool = False, timeout: float | None = None
) -> None:
    import selectors

    # Unlike the default, these need no descriptor of their own.
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(link, selectors.EVENT_WRITE if writing else selectors.EVENT_READ)
        if not selector.select(timeout):
            raise TimeoutError


_open: weakref.WeakSet[Connection] = weakref.WeakSet()


def _disown_all() -> None:
    for connection in list(_open):
        connection._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
