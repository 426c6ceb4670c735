"""Worker processes on this machine, each with a two-way connection. Nothing here knows of plans.

    shipment = Shipment(scale)  # the user's code: pickled once, for any number of workers
    worker = Worker(serve, shipment, threads=threads_each(4))
    await in_thread(worker.start)
    await worker.connection.send(np.arange(3))
    print(await worker.connection.receive())
    await in_thread(worker.stop)
    shipment.close()

    def serve(connection, shipment):  # in the worker; it may also be async
        scale = shipment.open()
        while True:
            connection.send_blocking(scale(connection.receive_blocking()))

| Module | Job |
|---|---|
| `worker` | `Worker`: starts a function in a process, learns of its end, and stops it |
| `connection` | `Connection`: messages both ways, on any event loop or none |
| `shipment` | `Shipment`: the user's code and what it captured |
| `errors` | `CarriedError`: an exception inside a message; `ConnectionClosed`; `WorkerDied` |
| `cores` | `usable_cores`, `threads_each` |
| `messages`, `memory` | How values are pickled, and the shared memory that their arrays arrive in |
| `generators` | Makes copies of a random generator draw different numbers |
| `processes`, `orders` | Where processes come from, and what they are told |
| `template`, `main` | What runs in them |

On Linux workers are forked from a template process, and arrays travel in shared memory. Elsewhere
each worker is a new interpreter, and arrays travel through the socket.
"""
