"""The pages of the reference, as autodoc directives for whatever the package exports."""

import inspect
import shutil

import aiodata
from aiodata import Dataset

MODULES = {
    "aiodata.testing": "Testing",
    "aiodata.integrations.torch": "PyTorch",
    "aiodata.integrations.huggingface": "Hugging Face",
    "aiodata.integrations.ray": "Ray",
    "aiodata.integrations.kafka": "Kafka",
    "aiodata.integrations.nats": "NATS",
    "aiodata.integrations.redis": "Redis",
    "aiodata.integrations.sql": "SQL",
    "aiodata.integrations.otel": "OpenTelemetry",
}
INTERNAL = "lease, most_workers"  # what the engine calls on an executor
# A name goes under the first title that has a word of it, and comes in the order of those words.
GROUPS = {
    "Errors": ("Error", "Warning"),
    "Options": ("Options", "Policy"),
    "Readers and writers": ("read_", "write_", "Roll", "sharded_", "parse_", "Feature"),
    "Open pipelines": ("Iterator", "checkpoint", "Stats"),
    "Building blocks": ("",),
}


def pages():
    """The text of each page, by its file name."""
    methods = {"Sources": [], "Transforms": [], "Running and inspecting": []}
    for name in public(Dataset):
        methods[kind_of_method(name)].append(name)
    dataset = [".. autoclass:: Dataset()"]
    for title, names in methods.items():
        links = ", ".join(f":meth:`{name} <Dataset.{name}>`" for name in sorted(names))
        dataset.append(f"**{title}:** {links}")
    for title, names in methods.items():
        dataset += [heading(title, "-"), *(f".. automethod:: Dataset.{name}" for name in names)]

    names = [n for n in aiodata.__all__ if n != "Dataset" and callable(getattr(aiodata, n))]
    groups = {title: [] for title in reversed(GROUPS)}
    for title, words in GROUPS.items():
        for word in words:
            groups[title] += [directive(name) for name in names if word in name]
            names = [name for name in names if word not in name]

    found = {}
    for title, directives in {"Dataset": dataset, **groups}.items():
        found[title] = [".. currentmodule:: aiodata", *directives]
    for module, title in MODULES.items():
        members = f".. automodule:: {module}\n   :members:\n   :exclude-members: {INTERNAL}"
        found[title] = [f"Import these from `{module}`.", members]
    return {
        title.lower().replace(" ", "-"): "\n\n".join([heading(title, "="), *parts]) + "\n"
        for title, parts in found.items()
    }


def write(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, text in pages().items():
        (folder / f"{name}.rst").write_text(text)


def public(cls):
    """In the order of the source, which has the common ones first and related ones together."""
    return [name for base in cls.__mro__ for name in vars(base) if not name.startswith("_")]


def kind_of_method(name):
    if isinstance(inspect.getattr_static(Dataset, name), staticmethod):
        return "Sources"
    returns = inspect.signature(getattr(Dataset, name)).return_annotation
    return "Transforms" if "Dataset[" in str(returns) else "Running and inspecting"


def directive(name):
    value = getattr(aiodata, name)
    if not inspect.isclass(value):
        return f".. autofunction:: {name}"
    if issubclass(value, BaseException):
        return f".. autoexception:: {name}\n   :show-inheritance:"
    made_for_you = name.endswith(("Iterator", "Stats", "Failure", "Policy", "Window"))
    # autodoc takes the field Retry.on for an alias of its default.
    members = "   :members:\n   :inherited-members: int\n   :exclude-members: on\n"
    return f".. autoclass:: {name}{'()' if made_for_you else ''}\n{members}"


def heading(title, line):
    return f"{title}\n{line * len(title)}"
