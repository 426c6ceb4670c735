"""The command as a process: in a pipe, on a terminal and under signals."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import pytest

import aiodata

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="signals and terminals of POSIX")


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def process(*arguments, env=(), **streams):
        with subprocess.Popen(
            [sys.executable, "-m", "aiodata", *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(Path(aiodata.__file__).parents[1]), **dict(env)},
            # A test run that a shell put in the background ignores SIGINT, and passes that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
            **{"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **streams},
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    return process


def test_head_ends_without_waiting_for_a_quiet_pipe_and_writes_utf8(start):
    with start("head", "-n1", "-f", "jsonl", "-", env={"PYTHONIOENCODING": "ascii"}) as child:
        child.stdin.write('"é"\n'.encode())
        child.stdin.flush()
        assert child.wait(60) == 0
        assert (child.stdout.read().decode(), child.stderr.read()) == ('"é"\n', b"")


def test_a_closed_pipe_ends_it_without_a_word(start, tmp_path):
    (tmp_path / "a.txt").write_text("line\n" * 100_000)
    with start("head", "--all", "a.txt") as child:
        assert child.stdout.readline() == b"line\n"
        child.stdout.close()
        assert (child.wait(60), child.stderr.read()) == (141, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_removes_the_unfinished_output(start, tmp_path, number):
    with start("convert", "-f", "lines", "-", "a.jsonl", "--shards", "2") as child:
        child.stdin.write(b"line\n" * 500_000)  # returns once the command is well under way
        child.stdin.flush()
        assert os.listdir(tmp_path)
        child.send_signal(number)
        assert (child.wait(60), child.stderr.read()) == (-number, b"")
    assert os.listdir(tmp_path) == []


def test_ctrl_c_still_gives_the_profile(start, tmp_path):
    (tmp_path / "forever.py").write_text(
        "import aiodata, os\n"
        "ds = aiodata.Dataset.counter().map(lambda x: x == 99 and os.write(2, b'\\n'))"
    )
    with start("profile", "forever:ds", "--seconds", "inf") as child:
        child.stderr.readline()
        child.send_signal(signal.SIGINT)
        out, err = child.communicate(timeout=60)
        assert (child.returncode, err) == (-signal.SIGINT, b"")
        assert b"Bottleneck: " in out


def on_terminal(start, *arguments):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    shown = b""
    with start(*arguments, stdout=theirs, stderr=theirs) as child, open(ours, "rb", 0) as screen:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while piece := screen.read(4096):
                shown += piece
        assert child.wait(60) == 0
    return shown.decode()


def test_a_terminal_gets_progress_which_is_wiped(start, tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    shown = on_terminal(start, "count", "a.txt")
    assert "count: 0 records" in shown and shown.endswith(" \r2\r\n")
    assert on_terminal(start, "count", "--quiet", "a.txt") == "2\r\n"


def test_a_record_cannot_steer_the_terminal(start, tmp_path):
    (tmp_path / "a.txt").write_text("\x1b[2J\x9b\x7f\tend\n")
    assert on_terminal(start, "head", "a.txt") == "\\u001b[2J\\u009b\\u007f\tend\r\n"
