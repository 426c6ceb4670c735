import asyncio

import pytest
import trio


def running_library():
    # Not sniffio: anyio's test runner tells it the answer.
    return "trio" if trio.lowlevel.in_trio_task() else "asyncio"


@pytest.fixture
async def library_of_fixture():
    return running_library()


@pytest.mark.anyio
async def test_a_test_marked_anyio_runs_on_the_back_end_it_names(
    anyio_backend_name, library_of_fixture
):
    assert running_library() == library_of_fixture == anyio_backend_name


async def test_an_unmarked_test_runs_on_asyncio(library_of_fixture):
    assert running_library() == library_of_fixture == "asyncio"


def test_a_plain_test_is_given_no_event_loop_that_nobody_would_close():
    with pytest.raises(RuntimeError, match="no current event loop"):
        asyncio.get_event_loop()
