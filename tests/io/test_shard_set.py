import errno
import itertools
import os
import subprocess
import sys

import fsspec
import pytest

from aiodata.formats.lines import Lines, LinesEncoder
from aiodata.storage import files as local
from aiodata.storage.calls import run_blocking
from aiodata.storage.paths import list_paths
from support.files import read, shard_set, write

OLD = [f"old {i}" for i in range(25)]
NEW = [f"new {i}" for i in range(25)]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, locks or rlimits")


def rows(pattern):
    return sorted(row for path in list_paths(pattern) for row in read(path, Lines()))


def names(paths):
    return sorted(map(os.path.basename, paths))


@pytest.mark.parametrize("remote", [False, True])
def test_a_finished_set_is_replaced_only_when_asked_whatever_its_count(tmp_path, remote):
    folder = f"memory://{tmp_path.name}/new [1]" if remote else f"{tmp_path}/new [1]"
    other = write(f"{folder}/t", LinesEncoder(), [], 1, suffix=".txt")
    paths = write(f"{folder}/t", LinesEncoder(), OLD, 3)
    assert [read(path, Lines()) for path in paths] == [OLD[0::3], OLD[1::3], OLD[2::3]]
    for count in (3, 2):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write(f"{folder}/t", LinesEncoder(), NEW, count)
    assert rows(f"{folder}/t@3") == sorted(OLD)
    paths = write(f"{folder}/t", LinesEncoder(), NEW, 2, overwrite=True)
    assert rows(f"{folder}/t*") == sorted(NEW)
    fs, path = fsspec.core.url_to_fs(folder)
    assert names(fs.ls(path, detail=False)) == names(paths + other)


KILLED_AT_EVERY_STEP = """
import itertools, os, signal, sys
from aiodata.formats.lines import LinesEncoder
from aiodata.storage.files import LocalFolder
from support import files

def write(folder, word):
    lines = [f"{word} {i}" for i in range(25)]
    files.write(f"{folder}/t", LinesEncoder(), lines, 10, overwrite=True)

def dying(method, steps):
    def call(*args, **options):
        if next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return method(*args, **options)
    return call

os.fsync = lambda descriptor: None  # A kill, unlike a power cut, does not need it.
for fatal in itertools.count():
    folder = f"{sys.argv[1]}/{fatal}"
    if sys.argv[2] == "True":
        write(folder, "old")
    if not os.fork():
        steps = itertools.count()
        for name in ("names", "append", "rename", "remove", "close"):
            setattr(LocalFolder, name, dying(getattr(LocalFolder, name), steps))
        write(folder, "new")
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@posix_only
@pytest.mark.parametrize("earlier", [False, True])
def test_a_writer_killed_at_any_moment_shows_no_part_and_can_be_run_again(
    tmp_path, monkeypatch, earlier
):
    command = [sys.executable, "-c", KILLED_AT_EVERY_STEP, tmp_path, str(earlier)]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    seen = set()
    for folder in tmp_path.iterdir():
        for shard in folder.glob("t-*"):
            index = int(shard.name[2:7])
            assert read(shard, Lines()) in (OLD[index::10], NEW[index::10])
        try:
            visible = rows(folder / "*")
        except FileNotFoundError:
            visible = []
        assert visible in ([], sorted(OLD), sorted(NEW))
        seen.add(visible[0] if visible else None)
        paths = write(folder / "t", LinesEncoder(), NEW, 10, overwrite=bool(visible))
        assert rows(folder / "t@10") == sorted(NEW)
        assert names(folder.iterdir()) == names(paths)
    assert seen == {None, "new 0", "old 0" if earlier else None}


@pytest.mark.parametrize("method", ["append", "store", "rename"])
def test_a_full_disk_at_any_step_leaves_the_earlier_set(tmp_path, monkeypatch, method):
    paths = write(tmp_path / "t", LinesEncoder(), OLD, 3)
    real = getattr(local.LocalFolder, method)
    for fatal in range({"append": 3, "store": 1, "rename": 6}[method]):
        steps = itertools.count()

        def failing(*args, **options):
            if next(steps) == fatal:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **options)

        monkeypatch.setattr(local.LocalFolder, method, failing)
        with pytest.raises(OSError, match="No space"):
            write(tmp_path / "t", LinesEncoder(), NEW, 3, overwrite=True)
        assert rows(tmp_path / "*") == sorted(OLD)
        assert names(tmp_path.iterdir()) == names(paths)


@posix_only
def test_real_limits_on_file_size_and_open_files(tmp_path):
    script = """
import os, resource, sys
from aiodata.formats.lines import LinesEncoder
from support.files import write
os.fsync = lambda descriptor: None
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write(sys.argv[1], LinesEncoder(), ["old"] * 200, 200)
write(sys.argv[1], LinesEncoder(), ["x" * 2000], 200, overwrite=True)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-B", "-c", script, tmp_path / "t"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "File too large" in result.stderr
    assert rows(tmp_path / "t@200") == ["old"] * 200
    assert len(os.listdir(tmp_path)) == 200


@posix_only
async def test_a_second_writer_of_one_set_is_refused(tmp_path):
    first = shard_set(tmp_path / "t", LinesEncoder(), 2)
    try:
        await first.open()
        await first.write(OLD)
        with pytest.raises(FileExistsError, match="Another writer"):
            write(tmp_path / "t", LinesEncoder(), NEW, 2)
        await first.commit()
    finally:
        await first.close()
    assert rows(tmp_path / "t@2") == sorted(OLD)


@posix_only
def test_without_working_locks_the_writer_that_opened_first_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda descriptor, operation: None)
    first = shard_set(tmp_path / "t", LinesEncoder(), 2, overwrite=True)
    try:
        run_blocking(first.open())
        paths = write(tmp_path / "t", LinesEncoder(), NEW, 2, overwrite=True)
        run_blocking(first.write(OLD))
        with pytest.raises(FileExistsError, match="Another writer"):
            run_blocking(first.commit())
    finally:
        run_blocking(first.close())
    assert rows(tmp_path / "t@2") == sorted(NEW)
    assert names(tmp_path.iterdir()) == names(paths)
