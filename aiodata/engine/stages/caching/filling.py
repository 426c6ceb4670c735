"""What the caches in memory and on disk have in common: how they treat ignored failures."""

import traceback
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Stage
from aiodata.engine.failures import Failure
from aiodata.engine.stages.passing.ignore_errors import IgnoreErrors
from aiodata.errors import DataLossError
from aiodata.log import advise
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.tree import rewrite, walk

_BAD_DATA = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class FillingStage(Stage):
    """Reads its input for passes to come, which may treat failures in another way."""

    met_failures = False  # that a later stage ignored
    may_keep = True  # False after a failure that might not happen again

    def input_context(self) -> Context:
        context = super().input_context()
        handlers = (self._note_failure, *context.handlers) if context.handlers else ()
        # What is cached must not depend on the epoch in which a worker happened to fill it.
        return context.but(epoch=0, handlers=handlers, on_gaps=(self._note_gaps, *context.on_gaps))

    def build_inputs(self, nodes: Sequence[Node]) -> list[Stage]:
        return super().build_inputs([rewrite(node, self._overhearing) for node in nodes])

    def _overhearing(self, node: Node) -> Node | None:
        """Failures that are ignored before the cache do not reach its handler."""
        if not isinstance(node, IgnoreErrors):
            return None

        def on_error(failure: Failure) -> Any:
            self._judge(failure)
            return node.on_error and node.on_error.given(failure)

        return node.changed(on_error=Function.of("on_error", on_error))

    def _note_gaps(self) -> None:
        self.met_failures = True

    async def _note_failure(self, failure: Failure) -> bool:
        self._note_gaps()
        self._judge(failure)
        return False

    def _judge(self, failure: Failure) -> None:
        error = failure.error
        lasts = _shows_bad_data(error) and failure.stage not in self._service_calls
        if self.may_keep and not (lasts or isinstance(error, DataLossError)):
            self.may_keep = False
            self._passing = f"{type(error).__name__} in stage '{failure.stage}'"

    @cached_property
    def _service_calls(self) -> set[str]:
        """The stages that seem to call a service, whose bad day can show as any exception."""
        return {
            call.label
            for node in walk(self.node)
            if isinstance(node, Calls)
            for call in node.members()
            if call.is_async or call.has_attempts or call.resource is not None
        }

    def say_why_not_kept(self) -> None:
        advise(
            f"{self.node.place} does not keep this pass, as the {self._passing} might not happen "
            "again. To keep it all the same, catch that error inside the function and filter"
        )

    def serves_past_failures(self) -> None:
        """The failures are not reported again, yet a cache filled from this one lacks the same."""
        for tell in self.context.on_gaps:
            tell()


def treatment_of_failures(context: Context) -> str:
    """A pass that met failures stands only for passes that would treat them alike."""
    return repr((context.ignoring, context.gaps))


def _shows_bad_data(error: Exception) -> bool:
    if not isinstance(error, OSError):
        return isinstance(error, _BAD_DATA)
    # Pillow reports a damaged image as an OSError without a number.
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    homes = (type(error).__module__, *modules[-1:])
    return error.errno is None and any(str(home).startswith("PIL") for home in homes)
