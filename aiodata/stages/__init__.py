"""One file for each transform or small family: its node, its async generator and its state."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiodata.stages import acknowledge as acknowledge
    from aiodata.stages import cache as cache
    from aiodata.stages import combining as combining
    from aiodata.stages import global_shuffle as global_shuffle
    from aiodata.stages import grouping as grouping
    from aiodata.stages import ignore_errors as ignore_errors
    from aiodata.stages import mixing as mixing
    from aiodata.stages import split as split
    from aiodata.stages import stateful as stateful
    from aiodata.stages import transform as transform
    from aiodata.stages import window as window
else:

    def __getattr__(name):
        # `stages.window` and the like are imported on first use, to keep the import quick.
        if find_spec(f"{__name__}.{name}") is None:
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")
