"""Plain synchronous codecs: bytes in, records out, and back."""
