"""Hooks for every test run, doctests included. pyproject.toml loads them with `-p`."""

import asyncio
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

# Hypothesis mixes in the constants of whichever of our modules are loaded, so that a seeded test
# would draw other examples after an edit, or after other tests.
providers.is_local_module_file = lambda _: False

HEAVY_SOURCES = (
    "engine/calls/pool/ray",
    "integrations/huggingface",
    "integrations/kafka",
    "integrations/nats",
    "integrations/ray",
    "integrations/redis",
    "integrations/torch",
)


def pytest_sessionstart():
    # looptime asks for the main thread's loop before every test. Until one has been set, asyncio
    # makes one, which nobody closes, and whose ResourceWarning fails whichever test collects it.
    asyncio.set_event_loop(None)


@contextmanager
def hidden_from_pytest_asyncio(config):
    # In auto mode pytest-asyncio claims every async test and fixture, so a test that anyio's
    # plugin labels [trio] would run on asyncio, and pass, without a word.
    mode, config.option.asyncio_mode = config.option.asyncio_mode, "strict"
    try:
        yield
    finally:
        config.option.asyncio_mode = mode


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pycollect_makeitem(collector, name, obj):
    marks = [*collector.iter_markers()]
    if collector.istestfunction(obj, name):
        marks += getattr(obj, "pytestmark", ())
    for_anyio = any(mark.name == "anyio" for mark in marks)
    with hidden_from_pytest_asyncio(collector.config) if for_anyio else nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    for_anyio = item.get_closest_marker("anyio") is not None
    with hidden_from_pytest_asyncio(item.config) if for_anyio else nullcontext():
        return (yield)


def is_heavy_source(path: Path, config) -> bool:
    package = config.rootpath / "aiodata"
    return path.is_relative_to(package) and (
        path.relative_to(package).as_posix().startswith(HEAVY_SOURCES)
    )


def pytest_ignore_collect(collection_path, config):
    # Collecting a module's doctests imports it, and so its extra.
    if "not heavy" in config.option.markexpr and is_heavy_source(collection_path, config):
        return True
    in_tests = collection_path.is_relative_to(config.rootpath / "tests")
    if in_tests and collection_path.suffix == ".py" and not collection_path.match("test_*"):
        return True  # a helper, or a program that a test runs
    return None


def pytest_itemcollected(item):
    if is_heavy_source(item.path, item.config):
        item.add_marker(pytest.mark.heavy)
