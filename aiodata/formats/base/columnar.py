"""The base of the formats whose rows can stay in columns."""

from aiodata.formats.base.format import Format


class ColumnarFormat(Format):
    """The `records` of its blocks may be `ArrowColumns`, as well as lists.

    The read stage makes rows of them unless the `columnar_batching` rule has found a taker.
    """
