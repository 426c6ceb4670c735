"""read_files, and what a failure says of the file or row."""

import threading
from operator import itemgetter

import pyarrow as pa
import pytest

import aiodata
from aiodata import AutoShardPolicy, CheckpointError, Dataset, DistributeOptions, Options
from support.web_server import web_server

DATA = [b"", b"\x1f\x8b" * 2_000_000, *(bytes([n]) * 5000 for n in range(38))]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for number, data in enumerate(DATA):
        (folder / f"{number:02}.gz").write_bytes(data)
    return folder


@pytest.fixture
def server():
    with web_server() as server:
        server.files.update({f"/{n:02}.gz": data for n, data in enumerate(DATA)})
        server.urls = [server.url + path for path in server.files]
        yield server


def number_of(file):
    return int(file["path"][-5:-3])


def test_files_come_as_they_are_stored_with_their_paths_as_listed(folder, server):
    paths = [*server.urls[:20], *sorted(map(str, folder.iterdir()))[20:30], *server.urls[30:]]
    expected = [{"path": path, "data": data} for path, data in zip(paths, DATA, strict=True)]
    assert aiodata.read_files(paths).cardinality() == 40
    assert list(aiodata.read_files(paths)) == expected
    assert list(aiodata.read_files(Dataset.from_generator(iter, [paths]))) == expected


def test_remote_files_are_fetched_many_at_once(server):
    together = threading.Barrier(30, timeout=20)
    server.on_request = lambda request: "/05" <= request.path < "/35" and together.wait()
    assert len(list(aiodata.read_files(server.urls))) == 40
    assert not together.broken


@pytest.mark.parametrize("policy", [AutoShardPolicy.AUTO, AutoShardPolicy.FILE])
def test_a_part_a_shard_and_a_checkpoint_fetch_no_other_files(server, policy):
    options = Options(distribute=DistributeOptions(auto_shard_policy=policy))
    train, held_out = aiodata.read_files(server.urls).split([0.75, 0.25])
    found = []
    for ds in (held_out, *(train.global_shuffle(0).auto_shard(2, n) for n in (0, 1))):
        server.requests.clear()
        with ds.with_options(options).open_sync() as it:
            own = list(map(number_of, it))
            it.checkpoint()
        assert {int(path[1:3]) for path, _ in server.requests} == set(own)
        found += own
    assert sorted(found) == list(range(40))


def test_it_resumes_on_other_workers_in_a_moved_folder_but_not_on_other_names(folder):
    def make(folder, workers, index):
        return (
            aiodata.read_files(folder).global_shuffle(0).auto_shard(workers, index).map(number_of)
        )

    found, states = [], []
    for index in range(2):
        with make(folder, 2, index).open_sync() as it:
            found += [next(it) for _ in range(3)]
            states.append(it.checkpoint())
    assert max(map(len, states)) < 10_000
    folder = folder.rename(folder.with_name("moved"))
    found += [n for index in range(3) for n in make(folder, 3, index).open_sync(resume=states)]
    assert sorted(found) == list(range(40))
    (folder / "07.gz").unlink()
    with pytest.raises(CheckpointError, match=r"40|39"):
        list(make(folder, 2, 0).open_sync(resume=states[0]))


def test_under_distribute_it_keeps_its_order_and_resumes(server):
    def make():
        return (
            aiodata.read_files(server.urls).global_shuffle(0).map(number_of).distribute(1, shards=3)
        )

    with make().open_sync() as it:
        head, state = [next(it) for _ in range(7)], it.checkpoint()
    assert head + list(make().open_sync(resume=state)) == list(Dataset.range(40).global_shuffle(0))


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_checkpoint_has_no_signatures(server, is_listed):
    def make(secret):
        urls = [f"{url}?X-Amz-Signature={secret}" for url in server.urls[2:]]
        server.files.update({url.removeprefix(server.url): b"x" for url in urls})
        names = urls if is_listed else Dataset.range(38).map(urls.__getitem__)
        return aiodata.read_files(names).map(itemgetter("data"))

    with make("hunter2").open_sync() as it:
        head, state = [next(it) for _ in range(5)], it.checkpoint()
    assert b"hunter2" not in state
    assert head + list(make("fresh").open_sync(resume=state)) == [b"x"] * 38


def test_a_missing_file_is_a_failure_of_its_own_element(folder, server):
    local, remote = aiodata.read_files(folder), aiodata.read_files(server.urls)
    (folder / "03.gz").unlink()
    del server.files["/05.gz"]
    with pytest.raises(FileNotFoundError, match=r"05\.gz"):
        list(remote)
    pairs = Dataset.zip(local.map(number_of), remote.map(number_of))
    assert list(pairs.ignore_errors()) == [(n, n) for n in range(40) if n not in (3, 5)]


async def test_a_name_is_acknowledged_once_its_file_is_finished(folder):
    names, acked = sorted(map(str, folder.iterdir())), []
    async with aiodata.read_files(
        Dataset.from_generator(iter, [names], ack=acked.extend)
    ).open() as it:
        async for file in it:
            assert file["path"] not in acked
    assert acked == names


def decode(element):
    if b"\x07" in (element.get("data") or element.get("jpg") or b"") or element.get("id") == 7:
        raise ValueError("cannot decode")


@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("kind", ["files", "tars", "saved", "arrow"])
async def test_a_failure_says_which_file_or_row_it_was(kind, calls, folder, tmp_path, caplog):
    rows = Dataset.range(20).map(lambda n: {"__key__": f"k{n}", "jpg": bytes([n])})
    if kind == "files":
        ds, origin = aiodata.read_files(folder).map(dict).shuffle(9), f"{folder}/09.gz"
    elif kind == "tars":
        (path,) = await aiodata.write_webdataset(rows, tmp_path / "a.tar")
        ds, origin = aiodata.read_webdataset(path).shuffle(20), f"sample 'k7' of {path}"
    elif kind == "saved":
        await Dataset.range(20).map(lambda n: {"id": n}).save(tmp_path / "saved")
        ds, origin = Dataset.load(tmp_path / "saved").global_shuffle(), f"row 7 of {tmp_path}/saved"
    else:
        with pa.ipc.new_file(path := tmp_path / "a.arrow", pa.schema({"id": pa.int64()})) as writer:
            writer.write(pa.table({"id": range(5, 25)}))
        ds, origin = aiodata.read_arrow(path).global_shuffle(), f"row 2 of {path}"
    with pytest.raises(ValueError, match="cannot decode") as raised:
        await ds.map(decode, calls).to_list()
    assert f"the element is from {origin}" in raised.value.__notes__[1]
    await ds.map(decode, calls).ignore_errors(on_error=(failures := []).append).to_list()
    assert failures[0].origin.startswith(origin) and origin in caplog.text


def test_a_failure_in_a_worker_names_its_file(folder):
    ds = aiodata.read_files(folder).map(decode).distribute(1)
    assert len(list(ds.ignore_errors(on_error=(failures := []).append))) == 39
    assert [failure.origin for failure in failures] == [f"{folder}/09.gz"]
