"""The parts of a URL, which may be a chain of fsspec's."""

import re

_CHAIN = re.compile(r"(.*?://(?:[^/]*:[^/]*@|\[[0-9A-Fa-f:]+\])?)(.*?)((?:::.*://.*)?)", re.DOTALL)


def split_chain(url: str) -> tuple[str, str, str]:
    """What comes before the path, the path, and the archive or the like that it is in.

    >>> split_chain("zip://d/a.txt::s3://bucket/a.zip")
    ('zip://', 'd/a.txt', '::s3://bucket/a.zip')
    """
    match = _CHAIN.fullmatch(url)
    assert match is not None
    return match[1], match[2], match[3]
