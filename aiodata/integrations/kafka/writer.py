"""Sends a dataset's elements to a topic."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import anyio
from aiokafka import AIOKafkaProducer, ConsumerRecord

from aiodata import arguments
from aiodata.integrations.kafka.clients import REQUEST_SECONDS, checked_settings
from aiodata.integrations.publishing import Readable, check_readable, checked_name, publish


async def write_topic(
    ds: Readable,
    servers: str | Sequence[str],
    topic: str,
    *,
    key: Callable[[Any], Any] | None = None,
    batch_size: int = 4096,
    **settings: Any,
) -> int:
    """Sends each element, and returns how many there were. Pass `ds.open()` to be able to drain.

    An element is a value: bytes, text, or what a `value_serializer` takes. A record from
    `read_topic` keeps its key and headers. `key(element)` gives the key. It sends what is ready,
    up to `batch_size`, and a source is acknowledged once Kafka has stored that. `settings` go to
    `AIOKafkaProducer`, which is idempotent unless they say otherwise.

    >>> async def copy(servers):
    ...     await write_topic(read_topic(servers, "in", "copy"), servers, "out")
    """
    check_readable(ds)
    checked_name("topic", topic)
    batch_size = arguments.integer("batch_size", batch_size, 1)
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function of the element, got {key!r}")
    defaults = {"enable_idempotence": settings.get("acks", "all") in ("all", -1)}
    settings = checked_settings(AIOKafkaProducer, servers, defaults | settings, {})

    def encoded(part: str, value: Any, number: int) -> Any:
        if value is None or isinstance(value, bytes) or settings.get(f"{part}_serializer"):
            return value
        if isinstance(value, str | bytearray | memoryview):
            return value.encode() if isinstance(value, str) else bytes(value)
        raise TypeError(
            f"the {part} of element {number} must be bytes or text, got {value!r}. "
            f"Encode it first, or pass {part}_serializer="
        )

    def message(element: Any, number: int) -> dict[str, Any]:
        value, own_key, headers = element, None, None
        if isinstance(element, ConsumerRecord):
            value, own_key, headers = element.value, element.key, list(element.headers)
        own_key = own_key if key is None else key(element)
        if value is None and own_key is None:
            raise TypeError(f"element {number} is None, which deletes a key, but it has no key")
        return {
            "value": encoded("value", value, number),
            "key": encoded("key", own_key, number),
            "headers": headers,
        }

    async def send(batch: list[Any], first: int) -> None:
        messages = [message(element, number) for number, element in enumerate(batch, first)]
        await asyncio.gather(*[await producer.send(topic, **each) for each in messages])

    producer = AIOKafkaProducer(**settings)
    try:
        await producer.start()
        return await publish(ds, send, batch_size)
    finally:
        with anyio.move_on_after(REQUEST_SECONDS, shield=True):
            await producer.stop()
