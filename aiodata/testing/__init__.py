"""Checks for your own pipelines. The `no_leaks` fixture comes with the pytest plugin."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from aiodata.testing.assertions import (
        assert_contract,
        assert_optimizer_safe,
        assert_partition,
        assert_resumable,
    )
else:

    def __getattr__(name: str) -> object:
        # Every pytest run imports this package, so the engine is only imported on first use.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from aiodata.testing import assertions

        return getattr(assertions, name)

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = ["assert_contract", "assert_optimizer_safe", "assert_partition", "assert_resumable"]
