"""Kafka: an acknowledging source in a consumer group, and a writer. Both run on aiokafka."""

try:
    import aiokafka  # noqa: F401
except ImportError as error:
    raise ImportError("Kafka needs aiokafka: pip install aiokafka") from error

from aiodata.integrations.kafka.source import read_topic
from aiodata.integrations.kafka.writer import write_topic

__all__ = ["read_topic", "write_topic"]
