"""What runs in a worker process: one function after another, each with a new connection."""

import contextlib
import gc
import inspect
import os
import pickle
import socket
import sys
import threading
from types import ModuleType
from typing import NoReturn

from aiodata.workers import generators, shipment
from aiodata.workers.connection import Connection
from aiodata.workers.errors import ConnectionClosed
from aiodata.workers.orders import Job, own_sources, receive_order, send_order


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()


def serve(control: socket.socket) -> NoReturn:
    """Tells the consumer of its sources whenever it is idle again."""
    status = 0
    try:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=control.close)
        if hasattr(sys.stdout, "reconfigure"):  # so that a kill loses no line
            sys.stdout.reconfigure(line_buffering=True)
        while True:
            _run(*receive_order(control))
            flush_output()
            send_order(control, own_sources())
            gc.collect()  # frees a model that the function held
    except (EOFError, OSError):  # the consumer has gone
        pass
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) and type(error.code) is int else 1
        if not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
    finally:
        flush_output()
        os._exit(status)  # a normal exit would wait for the function's threads and processes


def enter(handle: int, _: int) -> NoReturn:
    """For a worker that is a new interpreter. Its standard input ends with the consumer."""

    def end_with_consumer() -> None:
        os.read(consumer, 1)
        os._exit(1)

    consumer = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=end_with_consumer, daemon=True).start()
    control = socket.socket(fileno=handle)
    control.set_inheritable(False)
    send_order(control, os.getpid())  # on Windows the consumer may have started only a launcher
    serve(control)


def _run(job: Job, descriptors: list[int]) -> None:
    named = dict(zip(job.descriptors, descriptors, strict=True))
    for stream, name in enumerate(("stdout", "stderr"), 1):
        if name in named:
            os.dup2(named[name], stream)
            os.close(named[name])
    if sys.platform == "win32":
        link = socket.fromshare(job.shared_socket)
    else:
        link = socket.socket(fileno=named["socket"])
    sent = shipment.arrived(*job.shipment, file=named.get("shipment"))  # type: ignore[misc]
    connection = Connection(link, named.get("replies"), named.get("requests"), sent.definitions)
    failure = None
    try:
        _prepare(job)
        fn, arguments = pickle.loads(job.call)
        if inspect.iscoroutinefunction(fn):
            import anyio

            options = {"use_uvloop": os.name == "posix"}
            anyio.run(fn, connection, sent, *arguments, backend_options=options)
        else:
            fn(connection, sent, *arguments)
    except ConnectionClosed:
        pass
    except Exception as error:
        failure = error
    connection.finish(failure)
    connection.close()
    sent.close()
    sys.modules["__main__"] = ModuleType("__main__")


def _prepare(job: Job) -> None:
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["__worker__"] = True
    job.surroundings.adopt()
    for name in job.surroundings.modules:
        job.surroundings.load(name)
    own_sources()
    generators.reseed_imported(job.number)
