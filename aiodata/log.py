"""The library's logger. It is silent until the application configures logging."""

import logging

logger = logging.getLogger("aiodata")
logger.addHandler(logging.NullHandler())
