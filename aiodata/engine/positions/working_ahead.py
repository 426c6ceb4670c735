"""Stages that work ahead, saved as if they had read only what they have passed on."""

from aiodata.elements.structure import detach
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, Stage, runs, start
from aiodata.engine.failures import GAP
from aiodata.engine.positions.marks import Marks, MarksStage
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import PASSES_THROUGH, Prefetch


class AsOfReader(Node):
    """Follows a stage that gives one output for each input, and that reads `Marks`."""

    kind = "as_of_reader"

    def traits(self) -> Trait:
        # A checkpoint's elements must come in either after this node, or before the marks.
        is_transparent = self.input.has(Trait.TRANSPARENT)
        return PASSES_THROUGH if is_transparent else PASSES_THROUGH & ~Trait.TRANSPARENT


@runs(AsOfReader)
class _AsOfReaderStage(Stage):
    def __init__(self, node: AsOfReader, context: Context) -> None:
        super().__init__(node, context, inputs=())
        # With a gap for each ignored failure, the count of outputs is also that of inputs.
        ahead, self._hides_gaps = node.input, bool(context.handlers) and not context.gaps
        assert isinstance(ahead.input, Marks)
        ahead = ahead.over(ahead.input.changed(hides_gaps=self._hides_gaps))
        self.inputs = [start(ahead, self.input_context().but(gaps=bool(context.handlers)))]
        marks = self.upstream.upstream
        assert isinstance(marks, MarksStage)
        self._marks, self._passed = marks, 0
        marks.unread = lambda: marks.position - self._passed

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            self._passed += len(chunk)
            if chunk := [x for x in chunk if x is not GAP] if self._hides_gaps else chunk:
                yield chunk

    def save(self, snapshot: Snapshot) -> None:
        self._marks.save(snapshot)


class LastBuffer(Prefetch):
    """The buffer that the consumer reads."""

    def traits(self) -> Trait:
        return PASSES_THROUGH | Trait.STATELESS | Trait.CONCURRENT


@runs(LastBuffer)
class LastBufferStage(RelayStage):
    def __init__(self, node: LastBuffer, context: Context) -> None:
        super().__init__(node, context)
        assert isinstance(self.upstream, MarksStage)
        self.upstream.unread = self.channel.items.__len__

    def save(self, snapshot: Snapshot) -> None:
        self.upstream.save(snapshot)


class Copying(Node):
    """Follows a shuffle, whose buffer is too large to copy at each mark."""

    kind = "copying"
    declares = PASSES_THROUGH | Trait.STATELESS | Trait.SELF_CONTAINED


@runs(Copying)
class _CopyingStage(Stage):
    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            yield list(map(detach, chunk))
