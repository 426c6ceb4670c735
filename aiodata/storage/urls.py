"""Until the read stage imports these from their homes."""

from aiodata.urls import is_url as is_url
from aiodata.urls import redacted as redacted
