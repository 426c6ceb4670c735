"""Lets a field of a node or a file format say that it does not affect results."""

# `field(metadata=NO_EFFECT)` keeps a field out of a disk cache's fingerprint. Any other field
# counts, so a missing mark can at worst cause a needless refill.
NO_EFFECT = {"affects_results": False}
