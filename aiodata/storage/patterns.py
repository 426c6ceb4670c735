"""Until the read stage imports this from its home."""

from aiodata.storage.listing.patterns import expand_folder as expand_folder
