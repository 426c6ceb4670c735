"""What the caches in memory and on disk have in common."""

from aiodata.runtime.context import Context
from aiodata.runtime.failures import Failure
from aiodata.runtime.stage import Stage


class FillingStage(Stage):
    """Reads its input for passes to come, which may treat failures in another way."""

    met_failures = False

    def input_context(self) -> Context:
        context = super().input_context()
        handlers = (self._note_failure, *context.handlers) if context.handlers else ()
        # What is cached must not depend on the epoch in which a worker happened to fill it.
        return context.but(epoch=0, handlers=handlers)

    async def _note_failure(self, failure: Failure) -> bool:
        self.met_failures = True
        return False


def treatment_of_failures(context: Context) -> str:
    """A pass that met failures stands only for passes that would treat them alike."""
    return repr((context.ignoring, context.gaps))
