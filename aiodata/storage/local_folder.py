"""Until the last test imports this from its home."""

from aiodata.storage.local.folder import LocalFolder as LocalFolder
