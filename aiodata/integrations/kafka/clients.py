"""The settings of aiokafka's consumer and producer."""

import inspect
from typing import Any

from aiodata.integrations.publishing import checked_name

REQUEST_SECONDS = 5.0  # aiokafka would try a request for ever, and hold up a rebalance or a close


def checked_settings(
    client: type, servers: Any, settings: dict[str, Any], own: dict[str, Any]
) -> dict[str, Any]:
    """Checked now, since the client is only made once the pipeline runs."""
    if not isinstance(servers, list | tuple):
        servers = checked_name("servers", servers).split(",")
    if not servers:
        raise ValueError("servers must hold at least one host:port, got none")
    own = {"bootstrap_servers": [checked_name("servers", each).strip() for each in servers], **own}
    known = inspect.signature(client).parameters
    for name in settings:
        if name in own:
            raise TypeError(f"{name} cannot be given: aiodata sets it")
        if name not in known:
            raise TypeError(f"{name} is no argument of this function, nor of {client.__name__}")
    return settings | own
