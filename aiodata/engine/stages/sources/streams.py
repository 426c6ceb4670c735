"""The nodes of the sources that run a user's iterator."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Hashable, Iterator
from dataclasses import field
from typing import Any

from aiodata.errors import AiodataError
from aiodata.fields import NO_EFFECT
from aiodata.plan.calls.identity import identity_of
from aiodata.plan.node import Node, Trait, plan_node

_USED_UP = (
    "fn reads an iterator that has already ended, so this pass would be empty. Make a new one "
    "inside fn, or add cache()"
)


def _holds_an_iterator(make: Any) -> bool:
    held = [*make.args]
    if inspect.isfunction(fn := make.func):
        used = inspect.getclosurevars(fn)
        held += [*used.nonlocals.values(), *used.globals.values(), *(fn.__defaults__ or ())]
    return any(isinstance(each, Iterator | AsyncIterator) for each in held)


@plan_node
class Generated(Node):
    kind = "from_generator"
    declares = Trait.STREAMS
    make: Callable[[], Any]
    replayable: bool = field(default=False, metadata=NO_EFFECT)
    live: bool = False
    # Shared by every copy of the node: has an entry once a pass has given elements.
    passes: list[None] = field(default_factory=list, metadata=NO_EFFECT)

    def traits(self) -> Trait:
        return self.declares | Trait.LIVE if self.live else self.declares

    def cannot_resume(self) -> str | None:
        if self.replayable or self.live:
            return None
        return (
            "a generator's position cannot be saved. If it gives the same elements each time, "
            "use from_generator(..., replayable=True), which runs it again and skips"
        )

    def queue(self) -> Hashable:
        return identity_of(self.make)

    def open(self) -> Any:
        return self.make()

    def check(self, stream: object) -> None:
        if isinstance(stream, dict | str | bytes):
            raise TypeError(
                f"fn returned a {type(stream).__name__}, whose parts would become the elements. It "
                "is called once for each pass, and should yield every element"
            )
        if getattr(stream, "gi_frame", getattr(stream, "ag_frame", True)) is None:
            raise AiodataError(_USED_UP)

    def ended(self, count: int) -> None:
        """Told how many elements a pass has given."""
        if count:
            self.passes[:] = [None]
        elif self.passes and not self.live and _holds_an_iterator(self.make):
            raise AiodataError(_USED_UP)


class Iterated(Generated):
    kind = "from_iterable"


@plan_node
class OneShot(Iterated):
    declares = Trait.STREAMS | Trait.ONE_SHOT

    def open(self) -> Any:
        if self.passes:
            raise AiodataError(
                "this iterator has been read before, and cannot start again. For several passes "
                "give from_generator() a function that makes a new one, or add cache()"
            )
        self.passes.append(None)
        iterator = self.make()
        # A generator is closed afterwards; a file or a connection stays its owner's.
        if inspect.isgenerator(iterator) or inspect.isasyncgen(iterator):
            return iterator
        return _borrowed(iterator) if isinstance(iterator, AsyncIterable) else (x for x in iterator)


async def _borrowed(iterator: AsyncIterable[Any]) -> AsyncIterator[Any]:
    async for element in iterator:
        yield element
