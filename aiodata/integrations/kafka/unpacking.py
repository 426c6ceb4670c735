"""Makes aiokafka's records from its parsed batches in one loop.

aiokafka takes each record through three layers of Python calls, which cost a quarter of a read.
This is the only code that touches its private names, so it runs only on the versions that it was
tested with. Isolation of transactions and deserializers are left to aiokafka.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import aiokafka
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.consumer.fetcher import READ_UNCOMMITTED, FetchResult
from aiokafka.errors import CorruptRecordException

_TESTED_VERSIONS = ("0.12.0", "0.13.0", "0.14.0", "0.15.0")


def unpack_faster(consumer: AIOKafkaConsumer) -> None:
    """For a consumer that has started, has given no record yet, and is only read by `getmany`."""
    if aiokafka.__version__ not in _TESTED_VERSIONS:
        return
    fetcher = consumer._fetcher
    deserializes = fetcher._key_deserializer or fetcher._value_deserializer
    if fetcher._isolation_level == READ_UNCOMMITTED and not deserializes:
        fetcher._records = _Fetched(fetcher._records)


class _Fetched(OrderedDict[TopicPartition, Any]):
    """The fetcher's table of what it has received for each partition: records, or an error."""

    def __setitem__(self, place: TopicPartition, result: Any) -> None:
        if isinstance(result, FetchResult):
            result._partition_records = _Records(place, result._partition_records)
        super().__setitem__(place, result)


class _Records:
    """Stands in for a `PartitionRecords`. Each iteration goes on where the last one stopped."""

    def __init__(self, place: TopicPartition, unread: Any) -> None:
        self.next_fetch_offset: int = unread.next_fetch_offset
        self._rest = self._unpack(place, unread._records, unread._check_crcs)
        unread._records_iterator = None  # a cycle, which would keep the fetched bytes alive

    def __iter__(self) -> Iterator[Any]:
        return self._rest

    def _unpack(self, place: TopicPartition, batches: Any, checks_crcs: bool) -> Iterator[Any]:
        topic, partition = place
        new = object.__new__
        while batches.has_next():
            batch = batches.next_batch()
            if checks_crcs and not batch.validate_crc():
                raise CorruptRecordException(f"Invalid CRC - {place}")
            for stored in () if batch.is_control_batch else batch:
                if (offset := stored.offset) < self.next_fetch_offset:
                    continue  # a fetch begins with the whole batch that holds its offset
                self.next_fetch_offset = offset + 1
                record = new(ConsumerRecord)  # the call of `__init__` costs more than its work
                record.topic = topic
                record.partition = partition
                record.offset = offset
                record.timestamp = stored.timestamp
                record.timestamp_type = stored.timestamp_type
                record.key = key = stored.key
                record.value = value = stored.value
                record.checksum = stored.checksum
                record.serialized_key_size = -1 if key is None else len(key)
                record.serialized_value_size = -1 if value is None else len(value)
                record.headers = tuple(stored.headers)
                yield record
            self.next_fetch_offset = batch.next_offset  # compaction may have removed its last ones
