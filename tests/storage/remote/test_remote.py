import gzip
import io
import os
import zipfile

import aiohttp
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from aiodata import Retry
from aiodata.formats.lines import Lines, LinesEncoder
from aiodata.formats.tables.parquet_writer import ParquetEncoder
from aiodata.formats.tables.readers import Parquet
from aiodata.storage.files import identity
from aiodata.storage.paths import list_paths
from aiodata.storage.remote import retrying
from support.files import read, read_blocks, read_every_way, write
from support.web_server import web_server

ROWS = [f"row {i:05d}" for i in range(1000)]
DATA = "".join(f"{row}\n" for row in ROWS).encode()


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retrying, "DEFAULT_RETRY", Retry(2, backoff=0))


@pytest.fixture(params=[True, False], ids=["ranges", "no ranges"])
def server(request):
    with web_server(ranges=request.param) as server:
        server.files["/a"] = DATA
        yield server


def test_connections_dropped_after_rows_300_and_700_give_each_row_once(server):
    server.drops += [3004, 7000]
    rows = []
    for block in read_blocks(f"{server.url}/a", Lines()):
        rows += block.records
        if len(rows) in (300, 700):
            server.may_drop.release()
    assert rows == ROWS
    assert [asked for _, asked in server.requests] == [0, 3004, 7000][
        : 3 if server.ranges else 1
    ] + [None] * 2 * (not server.ranges)


def test_a_busy_server_is_tried_again_and_a_lasting_fault_is_raised_as_itself(server):
    server.statuses += [503, 429]
    assert read(f"{server.url}/a", Lines()) == ROWS
    server.statuses += [500] * 3
    with pytest.raises(aiohttp.ClientResponseError, match="500"):
        read(f"{server.url}/a", Lines())


def test_a_refusal_is_not_tried_again(server):
    with pytest.raises(FileNotFoundError, match="/b"):
        read(f"{server.url}/b", Lines())
    server.statuses += [403]
    with pytest.raises(aiohttp.ClientResponseError, match="403"):
        read(f"{server.url}/a", Lines())
    assert len(server.requests) == 2


def test_a_file_replaced_between_connections_is_not_spliced(server):
    server.drops += [3000]
    blocks = read_blocks(f"{server.url}/a", Lines())
    next(blocks)
    server.files["/a"] = DATA * 2
    server.may_drop.release()
    with pytest.raises(RuntimeError, match="replaced"):
        list(blocks)


def test_resuming_seeking_and_identity_work_over_http(server, tmp_path):
    rows = [{"blob": os.urandom(1 << 16)} for _ in range(40)]
    write(tmp_path / "p", ParquetEncoder(None, None), rows)
    server.files.update({"/p": (tmp_path / "p").read_bytes(), "/z?key=1": gzip.compress(DATA)})
    assert read_every_way(f"{server.url}/a", Lines(), [4000]) == ROWS
    assert read(f"{server.url}/z?key=1", Lines()) == ROWS
    assert read(f"{server.url}/p", Parquet()) == rows
    assert identity(f"{server.url}/p") == identity(str(tmp_path / "p"))


def test_a_literal_url_costs_no_request_and_a_set_is_checked(server):
    urls = (f"{server.url}/a", f"{server.url}/a?signature=*")
    assert list_paths(urls) == urls and server.requests == []
    server.files["/t-00000-of-00002.txt"] = b""
    with pytest.raises(FileNotFoundError, match="t-00001-of-00002"):
        list_paths(f"{server.url}/t@2.txt")
    server.files["/t-00001-of-00002.txt"] = b""
    assert len(list_paths(f"{server.url}/t-?????-of-00002.txt")) == 2


class Flaky(MemoryFileSystem):
    """Each entry of `faults` decides whether one read, or the opening of one upload, fails."""

    protocol = "flaky"
    faults = []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _open(self, path, mode="rb", **options):
        def maybe_fail():
            if Flaky.faults and Flaky.faults.pop(0):
                raise ConnectionResetError("the peer hung up")

        class File(io.BytesIO):
            def read(self, size=-1):
                maybe_fail()
                return super().read(size)

        if "r" in mode:
            self.info(path)  # It raises for a missing file.
            return File(self.store[path].getvalue())
        maybe_fail()
        return super()._open(path, mode, **options)


@pytest.fixture
def flaky(tmp_path):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    yield f"flaky://{tmp_path.name}"
    Flaky.faults.clear()
    Flaky().rm(tmp_path.name, recursive=True)


def test_any_file_system_is_retried_in_writing_and_from_the_offset_reached(flaky):
    Flaky.faults += [True, True]
    (url,) = write(f"{flaky}/a", LinesEncoder(), ROWS * 300)
    Flaky.faults += [False, True, True] * 3
    assert read(url, Lines(), block_bytes=1 << 20) == ROWS * 300
    assert Flaky.faults == []


def test_a_lasting_fault_inside_parquet_is_raised_not_reported_as_damage(flaky):
    (url,) = write(f"{flaky}/a", ParquetEncoder(None, None), [{"a": os.urandom(1 << 21)}])
    for good_reads in (1, 2):
        Flaky.faults[:] = [False] * good_reads + [True] * 9
        with pytest.raises(ConnectionResetError, match="hung up"):
            read(url, Parquet())


def test_files_inside_an_archive_are_listed_with_the_whole_chain(tmp_path):

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/one.txt", "1")
    (url,) = list_paths(f"zip://d/*.txt::{(tmp_path / 'a.zip').as_uri()}")
    assert read(url, Lines()) == ["1"]
