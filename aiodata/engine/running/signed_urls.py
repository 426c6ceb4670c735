"""Keeps the signed URLs that a pipeline was given out of its checkpoints.

Names wait in buffers like any other element. A checkpoint has their places in the list instead,
so a resume reads them under the signatures that it was given itself.
"""

from collections.abc import Mapping

from aiodata.engine.stages.sources.file_list import listed_texts
from aiodata.plan.node import Node
from aiodata.urls import is_url, may_have_secrets


def stand_ins(nodes: Mapping[int, Node]) -> dict[str, str]:
    """What a checkpoint has for each URL with a secret in it."""
    return {url: name for name, url in listed_urls(nodes).items() if may_have_secrets(url)}


def listed_urls(nodes: Mapping[int, Node]) -> dict[str, str]:
    """The URL that each stand-in means now."""
    return {
        f"aiodata signed URL {key}/{position}": url
        for key, node in nodes.items()
        for position, url in enumerate(node.files()[0] or listed_texts(node))
        if is_url(url)
    }
