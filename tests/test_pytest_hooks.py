import pytest
import sniffio


@pytest.fixture
async def library_of_fixture():
    return sniffio.current_async_library()


@pytest.mark.anyio
async def test_a_test_marked_anyio_runs_on_the_back_end_it_names(
    anyio_backend_name, library_of_fixture
):
    assert sniffio.current_async_library() == library_of_fixture == anyio_backend_name


async def test_an_unmarked_test_runs_on_asyncio(library_of_fixture):
    assert sniffio.current_async_library() == library_of_fixture == "asyncio"
