"""Checks for your own pipelines. The `no_leaks` fixture comes with the pytest plugin."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from aiodata.testing.contract import assert_contract
    from aiodata.testing.optimizer_safety import assert_optimizer_safe
    from aiodata.testing.partition import assert_partition
    from aiodata.testing.resumability import assert_resumable
else:

    def __getattr__(name: str) -> object:
        # Every pytest run imports this package, so the engine is only imported on first use.
        from importlib import import_module

        homes = {
            "assert_contract": "contract",
            "assert_optimizer_safe": "optimizer_safety",
            "assert_partition": "partition",
            "assert_resumable": "resumability",
        }
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{homes[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = ["assert_contract", "assert_optimizer_safe", "assert_partition", "assert_resumable"]
