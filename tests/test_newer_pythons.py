"""Programs that use what Python 3.14 and 3.15 added. They are text, which older ones can skip."""

import subprocess
import sys
import textwrap

import pytest

from aiodata.codec import values

since_314 = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
since_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.fixture
def run(tmp_path):
    def output_of(program):
        header = "import dataclasses, functools, pickle\nfrom aiodata import Dataset\n"
        (tmp_path / "program.py").write_text(header + textwrap.dedent(program))
        command = [sys.executable, "-B", "-W", "error", "program.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout.splitlines()

    return output_of


@since_314
def test_annotations_may_name_what_only_a_type_checker_knows(run):
    program = """
        @dataclasses.dataclass
        class Row:
            total: Number

        def add(a: Number, b: Number, *, more: Number = 0) -> Row:
            return Row(a + b + more)

        class Adder:
            def __call__(self, a: Number, b: Number) -> Row:
                return add(a, b)

        pairs = Dataset.range(3).enumerate()
        for fn in add, functools.partial(add, more=0), Adder(), Adder().__call__:
            here, away = pairs.map(fn), pairs.map(fn, 1, executor="process")
            for ds in here, away, pickle.loads(pickle.dumps(here)):
                print([int(row.total) for row in ds])
    """
    assert run(program) == ["[0, 2, 4]"] * 12


def test_a_cache_is_found_after_a_class_with_annotations_was_used_or_moved(run):
    program = """
        class Scale:
            factor: int = 2

            def __call__(self, n):
                print("called")
                return n * self.factor

        for _ in range(2):
            print(*Dataset.range(3, 4).map(Scale()).cache("cache"))
    """
    assert run(program) == ["called", "6", "6"]
    assert run("\n" + program) == ["6", "6"]


@since_315
def test_a_function_that_uses_lazy_imports_goes_to_a_process(run):
    program = """
        lazy import xml.dom
        lazy import xml.sax.saxutils
        lazy from math import factorial

        def describe(n):
            return xml.sax.saxutils.escape(f"{factorial(n)}>{xml.dom.Node.ELEMENT_NODE}")

        print(*Dataset.range(3, 4).map(describe, 1, executor="process"))
    """
    assert run(program) == ["6&gt;1"]


@since_315
@pytest.mark.parametrize(
    ("statement", "use"),
    [
        ("from own.settings import FACTOR", "FACTOR"),
        ("import own.settings", "own.settings.FACTOR"),
        ("import own", "own.FACTOR"),
    ],
)
def test_a_cache_follows_what_is_imported_lazily(run, tmp_path, statement, use):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/__init__.py").write_text("lazy from own.settings import FACTOR")
    program = f"""
        lazy {statement}
        lazy import not_installed

        def scale(n):
            print("called")
            return n * {use} if n else not_installed.zero

        for _ in range(2):
            print(*Dataset.range(1, 2).map(scale).cache("cache"))
    """
    for factor in "23":
        (tmp_path / "own/settings.py").write_text(f"FACTOR = {factor}")
        assert run(program) == ["called", factor, factor]


@since_315
def test_a_frozendict_is_stored_without_pickle():
    value = frozendict({"a": 1, 2: (3,)})  # noqa: F821
    back = values.decode(values.encode(value))
    assert (type(back), back) == (type(value), value)
