"""An exception from a process arrives as itself."""

import dataclasses
import json
import subprocess
import threading

import pytest

from aiodata import Dataset


def from_a_process(make):
    def call(_):
        raise make()

    with pytest.raises(Exception) as raised:
        list(Dataset.range(1).map(call, executor="process"))
    return raised.value


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "no such thing", path)


class Coded(Exception):
    __slots__ = ("why",)

    def __init__(self, code, *, why):
        super().__init__(code)
        self.why = why


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    row: int


class Reducing(Exception):
    def __reduce__(self):
        return Reducing, ("its own way",)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: Missing("/p"), "errno strerror filename filename2"),
        (lambda: OSError(18, "across devices", "/a", None, "/b"), "errno filename filename2"),
        (lambda: ConnectionResetError("no number"), "errno filename"),
        (lambda: Coded(4, why=None), "why"),
        (lambda: Frozen(3), "row"),
        (lambda: UnicodeDecodeError("utf-8", b"ab\xff", 2, 3, "bad"), "object start end reason"),
        (lambda: ModuleNotFoundError("none", name="cv2", path="/x"), "name path msg"),
        (lambda: SyntaxError("bad", ("f.py", 3, 4, "a b")), "filename lineno offset text"),
        (lambda: json.JSONDecodeError("bad", "a\nb", 2), "lineno pos"),
        (lambda: subprocess.CalledProcessError(3, ["ls"], b"out"), "returncode cmd output"),
    ],
)
def test_type_text_and_attributes_are_kept(make, names):
    error, expected = from_a_process(make), make()
    assert (type(error), str(error)) == (type(expected), str(expected))
    for name in names.split():
        assert getattr(error, name) == getattr(expected, name)


def test_an_exception_that_says_how_it_is_pickled_has_its_way():
    assert from_a_process(Reducing).args == ("its own way",)


def test_what_cannot_be_pickled_stays_behind_and_the_rest_arrives():
    class Held(Exception):
        def __init__(self):
            super().__init__("held")
            self.client, self.status = threading.Lock(), 503

    error = from_a_process(Held)
    assert (type(error), str(error), error.status) == (Held, "held", 503)
    assert repr(error.client) == "<a lock that stayed in the worker process>"


def test_a_group_keeps_its_members():
    class Faults(ExceptionGroup):
        def __new__(cls, members):
            return super().__new__(cls, "faults", members)

    error = from_a_process(
        lambda: ExceptionGroup("all", [Coded(4, why="w"), Faults([Missing("/p")])])
    )
    coded, faults = error.exceptions
    assert (error.message, coded.why, type(faults)) == ("all", "w", Faults)
    assert faults.exceptions[0].errno == 2


def test_the_cause_arrives_too_even_in_a_circle():
    def make():
        error, cause = ValueError("outer"), Missing("/p")
        error.__cause__, cause.__cause__ = cause, error
        return error

    assert from_a_process(make).__cause__.filename == "/p"
