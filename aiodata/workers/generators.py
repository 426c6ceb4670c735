"""Makes the copies of a random generator draw different numbers.

Each is seeded with its own next draw and a number that no other copy gets. So a seeded program
stays reproducible with one worker, and the original is never touched.
"""

import gc
import random
import sys
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

_found: dict[int, Any] = {}  # the generators that imports have made in this process
_modules_searched = 0


def generator_types() -> tuple[type, ...]:
    """NumPy's `Generator` keeps its state in a `BitGenerator`."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    kinds = [getattr(numpy, "BitGenerator", None), getattr(numpy, "RandomState", None)]
    return tuple(filter(None, [random.Random, *kinds, getattr(torch, "Generator", None)]))


def global_generator(library: str) -> Any:
    """The one behind `random.random`, `np.random.rand` or `torch.rand`."""
    module = __import__(library, fromlist=["_"])
    return module.default_generator if library == "torch" else module.random.__self__


def library_of(generator: Any) -> str | None:
    """The library whose global generator this is."""
    loaded = [name for name in ("random", "numpy.random", "torch") if sys.modules.get(name)]
    return next((name for name in loaded if global_generator(name) is generator), None)


def reseed(generators: Iterable[Any], number: int) -> None:
    for generator in generators:
        if isinstance(generator, random.Random):
            generator.seed(f"{generator.random()} {number}")
        elif hasattr(generator, "random_raw"):  # a BitGenerator; this also changes what it spawns
            generator.__init__([*generator.random_raw(4).tolist(), number])
        elif hasattr(generator, "manual_seed"):
            torch = sys.modules["torch"]
            draw = torch.randint(1 << 62, (), generator=generator, device=generator.device).item()
            generator.manual_seed(random.Random(f"{draw} {number}").getrandbits(63))
        else:  # a RandomState, which keeps one normal draw beside its BitGenerator
            generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})


def call_seeded(fn: Callable[[Any], Any], element: Any, seeds: list[int]) -> Any:
    """For a worker: calls `fn` with the global generators of Python, NumPy and torch seeded."""
    global_generator("random").seed(seeds[0])
    global_generator("numpy.random").seed(divmod(seeds[1], 2**32))
    if has_torch := "torch" in sys.modules:
        global_generator("torch").manual_seed(seeds[2])
    result = fn(element)
    # A function that imported torch itself has drawn from an unseeded generator.
    return result if has_torch or "torch" not in sys.modules else call_seeded(fn, element, seeds)


def find_imported() -> bool:
    """Looks through the objects that are not frozen, if there are new modules. True if so."""
    global _modules_searched
    if len(sys.modules) == _modules_searched:
        return False
    _modules_searched = len(sys.modules)
    objects = gc.get_objects()
    if "torch" in sys.modules:  # the collector does not track its generators
        objects += gc.get_referents(*objects)
    kinds = generator_types()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    for generator in compress(objects, map(wanted.__contains__, map(type, objects))):
        _found[id(generator)] = generator
    return True


def reseed_imported(number: int) -> None:
    """For a process that is a worker and nothing else. A module may seed itself on import."""
    find_imported()
    reseed(_found.values(), number)
