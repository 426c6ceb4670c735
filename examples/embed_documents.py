"""Follows a folder of documents, embeds them in batches, and stores each once.

    mkdir documents
    python examples/embed_documents.py documents sqlite:///vectors.db
    echo '{"id": "a", "text": "Hello there"}' >> documents/today.jsonl

After a kill it goes on from its last commit. A document that the model refuses is logged, and costs
no other its place. One that comes again under the same id replaces its row.
"""

import argparse
import asyncio
import logging
import signal
import zlib

import aiodata
from aiodata.errors import describe
from aiodata.integrations.sql import write_table

log = logging.getLogger("embed_documents")


async def toy_model(texts):
    """Stands for a request to an embedding API, which fails whole for one bad text."""
    await asyncio.sleep(0.05)
    if not all(text.strip() for text in texts):
        raise ValueError("400: an input is empty")
    slots = [[zlib.crc32(word.encode()) % 8 for word in text.split()] for text in texts]
    return [[own.count(slot) / len(own) for slot in range(8)] for own in slots]


def embedded(documents, model, set_aside):
    async def embed(batch):
        vectors = await model([document["text"] for document in batch])
        return [{"id": each["id"], "vector": v} for each, v in zip(batch, vectors, strict=True)]

    retries = aiodata.Retry(10, on=OSError, backoff=1)  # a longer outage ends the program
    rows = documents.map_batches(embed, 64, 4, max_wait=1, retries=retries, timeout=30)
    return rows.ignore_errors(ValueError, KeyError, TypeError, AttributeError, on_error=set_aside)


async def serve(folder, database):
    def set_aside(failure):
        log.warning("not stored: %.200r: %s", failure.element, describe(failure.error))

    documents = aiodata.read_jsonl(folder, follow=True)
    async with embedded(documents, toy_model, set_aside).open() as rows:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, rows.drain, 20)
        await write_table(rows, database, "vectors", job="embed", key="id", on_error=set_aside)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("database")
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    asyncio.run(serve(**vars(parser.parse_args())))
