"""Which codec a class or a tag has. It is imported on first use, as it imports all codecs."""

import sys

import numpy as np

from aiodata.codec import arrays, classes, standard
from aiodata.codec.registry import BY_CLASS, BY_TAG, Codec
from aiodata.elements.structure import is_arrow_batch

_BUILT_IN = standard.CODECS | arrays.CODECS
_OPTIONAL = arrays.TENSOR, classes.ENCODING, *arrays.ARROW.values()
_BUILT_IN_BY_TAG = {codec.tag: codec for codec in (*_BUILT_IN.values(), *_OPTIONAL)}


def codec_for(cls: type) -> Codec | None:
    """The codec for instances of exactly `cls`, if there is one."""
    if codec := BY_CLASS.get(cls) or _BUILT_IN.get(cls):
        return codec
    if cls is getattr(sys.modules.get("torch"), "Tensor", None):
        return arrays.TENSOR
    if is_arrow_batch(cls):
        return arrays.ARROW[cls.__name__]
    if cls is getattr(sys.modules.get("tokenizers"), "Encoding", None):
        return classes.ENCODING
    if cls.__module__ == "ml_dtypes" and issubclass(cls, np.generic):
        return arrays.SCALAR
    return classes.codec_of(cls)


def codec_tagged(tag: str) -> Codec:
    if codec := BY_TAG.get(tag) or _BUILT_IN_BY_TAG.get(tag):
        return codec
    if not tag.startswith(classes.TAG_PREFIX):
        raise ValueError(f"the data holds a {tag!r}, which this aiodata does not know")
    return classes.codec_named(tag)
