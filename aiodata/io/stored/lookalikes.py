"""Fingerprints of files that may hold a pipeline's elements, though its own fingerprint differs.

A function that counts its calls or keeps a memo has another digest after each pass. This process
remembers how digests changed while it filled a cache, so that the same pipeline, built again, finds
that cache. Nobody can tell whether such a change affects the elements, so the caller warns.
"""

from aiodata.io.stored.fingerprint import Fingerprint, short_name

_first_digests: dict[bytes, bytes] = {}  # by a stage's digest after a pass
_filled: dict[tuple[str, str], Fingerprint] = {}  # by the cache's path and the first digests


def _as_at_first(fingerprint: Fingerprint) -> Fingerprint:
    return [(part, _first_digests.get(digest, digest)) for part, digest in fingerprint]


def note_fill(prefix: str, before: Fingerprint, stages_after: Fingerprint) -> None:
    first = _as_at_first(before)
    for (_, old), (_, oldest), (_, new) in zip(before, first, stages_after, strict=False):
        if new != old:
            _first_digests[new] = oldest
    if first != before:
        _filled[prefix, short_name(first)] = before


def before_earlier_fills(prefix: str, fingerprint: Fingerprint) -> Fingerprint:
    first = _as_at_first(fingerprint)
    return _filled.get((prefix, short_name(first)), first)
