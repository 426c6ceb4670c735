"""The pytest plugin. pytest loads it on its own, and it does nothing until a test asks for it."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from types import MethodType
from typing import Any

import pytest

from aiodata.testing.leaks import Watch

_PYTEST = pytest.FixtureRequest.__module__.partition(".")[0]  # the package of its own fixtures
_PLUGINS = (_PYTEST, "pytest_asyncio", "anyio", "aiodata")


def _fail_if_any(left: list[str]) -> None:
    if left:
        pytest.fail("\n  ".join(["the test left behind:", *left]), pytrace=False)


class _Check:
    """Looks for one test's leaks as it returns, or else after the fixtures that may clean up.

    Tasks must be looked for while the loop runs: at its end it cancels them all.
    """

    def __init__(self) -> None:
        self.started = self.has_fixture = self.has_async_fixture = False
        self.tasks: Watch | None = None
        self.others: Watch | None = None

    def around(self, test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        async def async_test(*args: Any, **kwargs: Any) -> Any:
            self.started = True
            tasks, others = Watch(tasks=True, others=False), Watch(tasks=False)
            result = await test(*args, **kwargs)
            left = []
            if self.has_async_fixture:
                self.tasks = tasks.narrowed()
            else:
                left += await tasks.left_after_turns()
            if self.has_fixture:
                self.others = others.narrowed()
            else:
                left += await others.left_after_turns()
            _fail_if_any(left)
            return result

        @functools.wraps(test)
        def sync_test(*args: Any, **kwargs: Any) -> Any:
            self.started = True
            others = Watch(tasks=False)
            result = test(*args, **kwargs)
            if self.has_fixture:
                self.others = others.narrowed()
            else:
                _fail_if_any(others.left())
            return result

        return async_test if inspect.iscoroutinefunction(test) else sync_test

    def after_async(self, fixture: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(fixture, MethodType):
            return MethodType(self.after_async(fixture.__func__), fixture.__self__)

        @functools.wraps(fixture)
        async def checked(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async for value in fixture(*args, **kwargs):
                yield value
            if self.tasks is not None:
                _fail_if_any(await self.tasks.left_after_turns())

        return checked

    def after_fixtures(self) -> None:
        if self.others is not None:
            _fail_if_any(self.others.left())


_CHECK = pytest.StashKey[_Check]()


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # The old style also loads under pytest 7.
def pytest_fixture_setup(fixturedef: Any, request: Any) -> Iterator[None]:
    """Puts the checks after the first of the user's fixtures that yield: it ends last."""
    fixture = fixturedef.func
    is_async = inspect.isasyncgenfunction(fixture)
    if (
        fixturedef.scope == "function"
        and "no_leaks" in request.fixturenames
        and (is_async or inspect.isgeneratorfunction(fixture))
        and fixture.__module__.partition(".")[0] not in _PLUGINS
    ):
        check = request.node.stash.setdefault(_CHECK, _Check())
        if not check.has_fixture:
            check.has_fixture = True
            request.addfinalizer(check.after_fixtures)
        if is_async and not check.has_async_fixture:
            check.has_async_fixture = True
            fixturedef.func = check.after_async(fixture)
    yield
    fixturedef.func = fixture


@pytest.fixture
def no_leaks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fails a test that leaves a task, a thread, an open file or shared memory behind.

    Whatever the test starts must end within 3 s of its return, or of the teardown of its
    fixtures. Idle pool workers may stay.
    """
    item, watch = request.node, Watch(tasks=False)
    check = item.stash.setdefault(_CHECK, _Check())
    if isinstance(item, pytest.Function):
        test = item.obj
        item.obj = check.around(test)
        yield
        item.obj = test
    else:
        yield
    del item.stash[_CHECK]  # A plugin may run the test again.
    if not check.started:  # a doctest, or a test that asked for the fixture while it ran
        _fail_if_any(watch.left())
