"""Codecs for the record batches and tables of pyarrow, as Arrow IPC streams."""

from typing import Any

import numpy as np

from aiodata.codec.registry import Codec, Raw


def _to_plain(table: Any) -> list[Any]:
    def content() -> Any:
        import pyarrow as pa

        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
        return np.frombuffer(sink.getvalue(), np.uint8)

    return [Raw(content)]


def _read(plain: Any) -> tuple[list[Any], Any]:
    try:
        import pyarrow as pa
    except ImportError:
        raise ValueError("the data holds Arrow batches: pip install pyarrow") from None
    from aiodata.elements.arrow.validation import validated

    try:
        reader = pa.ipc.open_stream(bytes(plain[0]))
        return list(map(validated, reader)), reader.schema
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"an Arrow batch is damaged: {error}") from None


def _table(plain: Any) -> Any:
    batches, schema = _read(plain)
    import pyarrow as pa

    return pa.Table.from_batches(batches, schema)


#: By the names of the classes.
CODECS = {
    "RecordBatch": Codec("arrow batch", _to_plain, lambda plain: _read(plain)[0][0]),
    "Table": Codec("arrow table", _to_plain, _table),
}
