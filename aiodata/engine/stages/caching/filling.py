"""What the caches in memory and on disk have in common."""

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Stage
from aiodata.engine.failures import Failure


class FillingStage(Stage):
    """Reads its input for passes to come, which may treat failures in another way."""

    met_failures = False

    def input_context(self) -> Context:
        context = super().input_context()
        handlers = (self._note_failure, *context.handlers) if context.handlers else ()
        # What is cached must not depend on the epoch in which a worker happened to fill it.
        return context.but(epoch=0, handlers=handlers, on_gaps=(self._note_gaps, *context.on_gaps))

    def _note_gaps(self) -> None:
        self.met_failures = True

    async def _note_failure(self, failure: Failure) -> bool:
        self._note_gaps()
        return False

    def serves_past_failures(self) -> None:
        """The failures are not reported again, yet a cache filled from this one lacks the same."""
        for tell in self.context.on_gaps:
            tell()


def treatment_of_failures(context: Context) -> str:
    """A pass that met failures stands only for passes that would treat them alike."""
    return repr((context.ignoring, context.gaps))
