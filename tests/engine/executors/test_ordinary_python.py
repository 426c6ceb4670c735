"""What works in a forked DataLoader works with executor="process", wherever it was written."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

from aiodata import Dataset

# Each defines `f`, which must give in a process what it gives here.
CASES = {
    "cache": """
        @functools.cache
        def f(n): return n if n < 2 else f(n - 1) + f(n - 2)
    """,
    "lru_cache on a method": """
        class Vocabulary:
            @functools.lru_cache(maxsize=7, typed=True)
            def number(self, n): return -n
        def f(n): return Vocabulary().number(n), Vocabulary.number.cache_parameters()
    """,
    "singledispatch": """
        class Text(str): pass
        @functools.singledispatch
        def kind(value): return "other"
        kind.register(Text, lambda value: "text")
        kind.register(collections.abc.Sequence, lambda value: "sequence")
        def f(n): return kind(n), kind(Text()), kind([])
        f(0)
    """,
    "singledispatchmethod": """
        class Visitor:
            @functools.singledispatchmethod
            def visit(self, value): return "other"
            @visit.register(int)
            def _(self, value): return "int"
        visitor = Visitor()
        def f(n): return visitor.visit(n), visitor.visit("")
        f(0)
    """,
    "cached_property": """
        class Table:
            @functools.cached_property
            def rows(self): return [1]
        def f(n): return (table := Table()).rows is table.rows
    """,
    "enums": """
        class Size(enum.Enum):
            SMALL = (1, 2)
            LARGE = (3, 4)
            BIG = (3, 4)
            def __init__(self, width, height): self.width = width
        class Label(str, enum.Enum):
            def __new__(cls, value, title):
                member = str.__new__(cls, value)
                member._value_, member.title_ = value, title
                return member
            CAT = "cat", "A cat"
        class Mode(enum.IntFlag):
            READ = enum.auto()
            WRITE = enum.auto()
            BOTH = READ | WRITE
        def f(n):
            return Size.BIG, Size["BIG"].width, Label("cat").title_, Mode(n), Mode.BOTH, list(Size)
    """,
    "dataclasses": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Row:
            n: int
            tags: list = dataclasses.field(default_factory=list)
        def f(n):
            needed = [x.name for x in dataclasses.fields(Row) if x.default is dataclasses.MISSING]
            return dataclasses.replace(Row(0), n=n), needed
    """,
    "slots": """
        class Point:
            __slots__ = ("x", "y")
            def __init__(self, x): self.x = x
            def __eq__(self, other): return type(other) is Point and self.x == other.x
        def f(n): return Point(n)
    """,
    "typing": """
        T, P, Id = typing.TypeVar("T"), typing.ParamSpec("P"), typing.NewType("Id", int)
        class Pair(typing.NamedTuple):
            left: Id
            right: int = 2
        class Record(typing.TypedDict):
            n: Id
        class Sized(typing.Protocol):
            def size(self) -> int: ...
        class Box(Sized, typing.Generic[T]):
            def size(self, call: typing.Callable[P, T] = None): return 1
        def f(n): return Pair(Id(n)), Record(n=n), Box[int]().size()
    """,
    "a registry of subclasses": """
        class Step(abc.ABC):
            known = {}
            def __init_subclass__(cls, *, group): Step.known[group, cls.name] = cls
        class Double(Step, group="math"):
            name = "double"
            def __call__(self, n): return 2 * n
        def f(n): return Double()(n), Step.known["math", "double"], len(Step.known)
    """,
    "a metaclass": """
        class Named(type):
            def __new__(meta, name, bases, body):
                return super().__new__(meta, name, bases, {**body, "title": body["name"].title()})
        class Cat(metaclass=Named):
            name = "cat"
        def f(n): return Cat.title
    """,
    "closures that share a variable": """
        def pair():
            value = None
            def put(n):
                nonlocal value
                value = n
            return put, lambda: value
        put, get = pair()
        def f(n): return put(n) or get()
    """,
    "a sentinel": """
        NOTHING = object()
        def f(n): return NOTHING
    """,
    "what pickle refuses": """
        HEADER, local = struct.Struct("<H"), threading.local()
        scale = contextvars.ContextVar("scale", default=3)
        def f(n): return HEADER.pack(n), getattr(local, "client", None), scale.get()
    """,
    "locks": """
        lock, reentrant = threading.Lock(), threading.RLock()
        def f(n):
            with lock, reentrant, reentrant: return n
    """,
    "pickle inside the function": """
        @dataclasses.dataclass
        class Stored:
            n: int
        def f(n): return pickle.loads(pickle.dumps(Stored(n)))
    """,
    "a name of the global generator": """
        from random import random as draw
        def f(n): return random.seed(n) or draw()
    """,
    "the command line": "def f(n): return sys.argv",
}
if sys.version_info >= (3, 12):
    CASES["type parameters"] = """
        type Ids = list[int]
        def f[T](n: T, ids: Ids = None) -> T: return n
    """

START = """
import abc, collections, contextvars, dataclasses, enum, functools, pickle, random, struct, sys
import threading, typing
from aiodata import Dataset

def check(name):
    try:
        found = list(Dataset.range(4).map(f, executor="process"))
        print(name, found == [f(n) for n in range(4)] or found, sep=": ")
    except Exception as error:
        print(name, repr(error), sep=": ")
"""

# A notebook runs each cell by itself, in a `__main__` that has no file.
NOTEBOOK = """
import sys, types
sys.modules["__main__"] = main = types.ModuleType("__main__")
for number, cell in enumerate({cells!r}):
    exec(compile(cell, f"<cell {{number}}>", "exec"), vars(main))
"""


def python(*arguments):
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()


def script(code):
    return python("-c", "from aiodata import Dataset\n" + textwrap.dedent(code))


@pytest.mark.parametrize("place", ["script", "guarded script", "command", "notebook"])
def test_code_of_the_main_module_gives_the_same_results_in_a_process(place, tmp_path):
    guard = 'if __name__ == "__main__": ' * (place == "guarded script")
    cells = [START]
    cells += [f"{textwrap.dedent(code)}\n{guard}check({name!r})" for name, code in CASES.items()]
    (path := tmp_path / "program.py").write_text("\n".join(cells))
    code = NOTEBOOK.format(cells=cells) if place == "notebook" else path.read_text()
    printed = python(path) if "script" in place else python("-c", code)
    assert printed == [f"{name}: True" for name in CASES]


def test_nothing_that_comes_back_changes_the_consumers_own_class():
    code = """
        import pickle
        SCALE, SEEN, MADE = 1, [], []
        class Base:
            def __init_subclass__(cls): MADE.append(cls)
        class Row(Base):
            def scale(self): return SCALE
            def note(self): SEEN.append(1)
        made = Dataset.range(3).map(lambda n: Row(), executor="process")
        passed = Dataset.from_sequence([Row()]).map(lambda row: [row], executor="process")
        print({type(row) for row in [*made, *next(iter(passed))]} == {Row})
        pickle.loads(pickle.dumps(made))
        SCALE = 10
        Row().note()
        print(Row().scale(), SEEN, MADE == [Row])
        print(*made.map(lambda row: row.scale(), executor="process"))
    """
    assert script(code) == ["True", "10 [1] True", "10 10 10"]


def test_an_element_of_the_scripts_class_shares_its_globals_with_the_function():
    code = """
        current = None
        class Row:
            def read(self): return current
        def f(row):
            global current
            current = "set in the worker"
            return isinstance(row, Row) and row.read()
        print(*set(Dataset.from_sequence([Row()] * 20).map(f, executor="process")))
    """
    assert script(code) == ["set in the worker"]


def test_a_traceback_shows_the_scripts_own_line(tmp_path):
    (path := tmp_path / "program.py").write_text(
        "from aiodata import Dataset\n"
        "def f(n): return 1 / n\n"
        'try: list(Dataset.range(1).map(f, executor="process"))\n'
        "except ZeroDivisionError as error: print(error.__notes__[0])\n"
    )
    assert "    def f(n): return 1 / n" in python(path)


def test_a_module_that_was_loaded_from_a_file_off_the_path_is_found(tmp_path):
    (tmp_path / "settings.py").write_text("def f(n): return n + 1")
    code = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("plugin", {str(tmp_path / "settings.py")!r})
        sys.modules["plugin"] = plugin = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        print(*Dataset.range(2).map(plugin.f, executor="process"))
    """
    assert script(code) == ["1 2"]


def test_a_captured_memmap_is_mapped_by_the_worker_and_not_copied(tmp_path):
    whole = np.memmap(tmp_path / "tokens", np.uint16, "w+", offset=6, shape=(50, 1000))
    whole[:] = np.arange(1000)
    part = np.asarray(whole[10:, ::-2])

    def mark(n):
        whole[n, 0] = 77
        whole.flush()
        return part[n, :2].tolist()

    assert list(Dataset.range(2).map(mark, executor="process")) == [[999, 997]] * 2
    assert whole[:3, 0].tolist() == [77, 77, 0]
    (tmp_path / "other").write_bytes(bytes(200_000))
    (tmp_path / "other").replace(tmp_path / "tokens")
    assert list(Dataset.range(1).map(lambda _: part[0, 0], executor="process")) == [999]


def test_a_slice_of_an_arrow_table_crosses_without_the_rest():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"n": range(100_000), "text": ["some text"] * 100_000})
    (rows,) = Dataset.range(1).map(lambda _: table.slice(500, 2), executor="process")
    assert rows.equals(table.slice(500, 2)) and rows.get_total_buffer_size() < 1000


@pytest.mark.heavy
def test_tensors_cross_as_they_are_and_without_what_they_are_a_view_of():
    import torch

    class Image(torch.Tensor):
        pass

    def views(_):
        table = torch.arange(250_000.0).reshape(-1, 10)
        images = table[:4800].reshape(4, 3, 40, 100).contiguous(memory_format=torch.channels_last)
        return [
            table[7],
            table[:5000, 3],
            table[3, 4],
            table[:0],
            table[:2].T,
            table[:9000].bfloat16()[1:],
            (table > 9)[:3],
            torch.complex(table, table)[2].conj(),
            table[5].as_subclass(Image),
            table[6].requires_grad_(),
            torch.nn.Parameter(table[8]),
            torch.ones(1).expand(1000, 1000),
            images,
        ]

    (found,) = Dataset.range(1).map(views, executor="process")
    for tensor, expected in zip(found, views(0), strict=True):
        assert torch.equal(tensor, expected) and tensor.dtype == expected.dtype
        assert (type(tensor), tensor.requires_grad) == (type(expected), expected.requires_grad)
        assert tensor.untyped_storage().nbytes() <= tensor.numel() * tensor.element_size()
    assert found[-1].is_contiguous(memory_format=torch.channels_last)
    assert found[-2].untyped_storage().nbytes() == 4


@pytest.mark.heavy
def test_a_captured_model_runs_and_learns_in_a_process():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.BatchNorm1d(100))

    def gradient(n):
        model.zero_grad()
        model(torch.eye(100)[: n + 2]).square().sum().backward()
        return model[0].weight.grad.clone()

    for n, found in enumerate(Dataset.range(2).map(gradient, executor="process")):
        assert torch.allclose(found, gradient(n), atol=1e-4)
