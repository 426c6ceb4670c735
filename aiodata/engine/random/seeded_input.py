"""An element on its way to a random_map's function, together with its seed."""

from typing import Any, NamedTuple

from aiodata.codec import values


class WithSeed(NamedTuple):
    seeded_element: Any
    words: tuple[int, ...]


values.register(WithSeed, "with_seed", tuple, lambda plain: WithSeed(*plain))
