"""Worker processes on this machine, each with a two-way connection. Nothing here knows of plans.

    shipment = Shipment(scale)  # the user's code: pickled once, for any number of workers
    worker = Worker(serve, shipment, threads=threads_each(4))
    await in_thread(worker.start)
    await worker.send(np.arange(3))
    print(await worker.receive())
    await in_thread(worker.stop)
    shipment.close()

    def serve(connection, delivery):  # in the worker; it may also be async
        scale = delivery.open()
        while True:
            connection.send_blocking(scale(connection.receive_blocking()))

On Linux workers are forked from a template process, and arrays travel in shared memory. Elsewhere
each worker is a new interpreter, and arrays travel through the socket.
"""
