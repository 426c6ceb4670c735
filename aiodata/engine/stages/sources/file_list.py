"""The source of file names."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from aiodata.engine.stages.sources.lookup import Items
from aiodata.fields import NO_EFFECT
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.numbers import Range
from aiodata.plan.random_access import LOOKS_UP


@plan_node
class FileList(Items):
    kind = "list_files"
    declares = LOOKS_UP | Trait.LISTS_FILES | Trait.SELF_CONTAINED
    storage_options: Mapping[str, Any] | None = field(default=None, metadata=NO_EFFECT)

    def tuning(self) -> Mapping[str, Any]:
        return {"files": len(self.data)}

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        return self.data, self.storage_options


def listed_texts(node: Node) -> list[str]:
    """The texts of a source that is a list of them, as `from_sequence(urls)` is."""
    if not isinstance(node, Items) or node.first_name() is None:
        return []
    return [str(name) for name in node.data if isinstance(name, str)]


def file_list(
    paths: tuple[str, ...], storage_options: Mapping[str, Any] | None, name: str | None = None
) -> FileList:
    # The count is left out of the signature: the files' own check says better what has changed.
    return FileList(
        inputs=(_FilePositions(numbers=range(len(paths)), internal=True),),
        data=paths,
        storage_options=storage_options,
        name=name,
    )


class _FilePositions(Range):
    def arguments(self) -> Mapping[str, Any]:
        return {}
