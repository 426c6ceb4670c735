"""Statistics measure real time, so here a slow part sleeps, and the others do next to nothing."""

import asyncio
import re
import time
from html.parser import HTMLParser

import pytest

from aiodata import AUTOTUNE, Dataset, Options, read_lines

COUNT, DELAY = 12, 0.01
NUMBERS = Dataset.range(COUNT)


def quick(x):
    return x + 1


def blocks(x):
    time.sleep(DELAY)
    return x


async def waits(x):
    await asyncio.sleep(DELAY)
    return x


async def waits_briefly(x):
    await asyncio.sleep(DELAY / 20)
    return x


def blocking_stream(*_):
    yield from map(blocks, range(COUNT))


async def waiting_stream(*_):
    for x in range(COUNT):
        yield await waits(x)


async def waiting_transform(upstream):
    async for x in upstream:
        yield await waits(x)


class BlockingSequence:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return blocks(index)


def inside(calls):
    inner = Dataset.range(COUNT // 2).map(quick).map(waits, name="slow")
    return Dataset.range(2).interleave(lambda _: inner, 2, num_parallel_calls=calls)


SLOW = {
    "sync source": Dataset.from_generator(blocking_stream, name="slow"),
    "async source": Dataset.from_generator(waiting_stream, name="slow"),
    "sequence": Dataset.from_sequence(BlockingSequence(), name="slow"),
    "sync map": NUMBERS.map(blocks, name="slow"),
    "async map": NUMBERS.map(waits, name="slow"),
    "threads": NUMBERS.map(blocks, 2, name="slow"),
    "tasks": NUMBERS.map(waits, 2, name="slow"),
    "tuned threads": NUMBERS.map(blocks, AUTOTUNE, name="slow"),
    "filter": NUMBERS.filter(blocks, name="slow"),
    "transform": NUMBERS.transform(waiting_transform, name="slow"),
    "behind a prefetch": NUMBERS.prefetch(2).map(waits, name="slow").prefetch(2),
    "one branch": Dataset.zip(NUMBERS, NUMBERS.map(waits, name="slow")).map(sum),
    "inside interleave": inside(None),
    "inside parallel interleave": inside(2),
    "interleaved stream": Dataset.range(1).interleave(waiting_stream, name="slow"),
    "interleaved streams": Dataset.range(2).interleave(blocking_stream, 2, 1, 2, name="slow"),
    "rate limit": NUMBERS.rate_limit(1, per=DELAY, name="slow"),
}


async def measure(dataset, step=None, **settings):
    async with dataset.open(**settings) as it:
        async for element in it:
            if step and asyncio.iscoroutine(result := step(element)):
                await result
    return it.stats()


async def bottleneck(dataset, step=None, **settings):
    """A busy machine may stall any stage once; a wrong attribution is wrong every time."""
    names = []
    while len(names) == len(set(names)):
        names.append((await measure(dataset, step, **settings)).bottleneck)
    return names[-1]


def stage(stats, name):
    (found,) = (each for each in stats.stages if each.name == name)
    return found


@pytest.mark.parametrize("case", SLOW)
async def test_the_slow_stage_is_the_bottleneck(case):
    assert await bottleneck(SLOW[case].map(quick).batch(2)) == "slow"


@pytest.mark.parametrize("case", ["sync source", "sync map", "tasks"])
async def test_the_slow_stage_is_the_bottleneck_in_the_background(case):
    assert await bottleneck(SLOW[case].map(quick), background=True) == "slow"


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("step", [blocks, waits])
@pytest.mark.parametrize(
    ("fn", "calls"), [(quick, None), (waits_briefly, None), (waits_briefly, 4)]
)
async def test_a_slow_consumer_is_the_bottleneck(fn, calls, step, background):
    assert await bottleneck(NUMBERS.map(fn, calls), step, background=background) == "consumer"


@pytest.mark.parametrize("slow_consumer", [False, True])
def test_synchronous_iteration_is_measured_too(slow_consumer):
    with NUMBERS.map(quick if slow_consumer else blocks, name="stage").open_sync() as it:
        for element in it:
            (blocks if slow_consumer else quick)(element)
    assert it.stats().bottleneck == ("consumer" if slow_consumer else "stage")


async def test_a_stage_that_holds_the_loop_is_not_mistaken_for_the_consumer():
    assert await bottleneck(SLOW["sync map"], waits_briefly) == "slow"


async def test_inner_datasets_that_run_at_once_share_their_time():
    inner = Dataset.range(3).map(waits)
    wide = Dataset.range(8).interleave(lambda _: inner, 8, num_parallel_calls=8)
    stats = await measure(wide)
    assert 3 * DELAY * 0.9 < stage(stats, "map(waits)").working <= stats.elapsed


async def test_a_stalled_pipeline_does_not_blame_its_consumer():
    async def stalls(x):
        await (waits(x) if x == 0 else asyncio.Event().wait())

    async with NUMBERS.map(stalls).open() as it:
        await anext(it)
        reading = asyncio.ensure_future(anext(it))
        await asyncio.sleep(20 * DELAY)
        stats = it.stats()
        reading.cancel()
    assert stats.bottleneck == "map(stalls)"


async def test_stages_of_one_name_are_told_apart():
    stats = await measure(NUMBERS.map(quick, name="same").map(waits, name="same"))
    assert [each.is_bottleneck for each in stats.stages] == [False, False, True, False]


async def test_figures_count_elements_failures_and_waits():
    dataset = NUMBERS.map(lambda x: 1 // x, name="divide").ignore_errors().map(waits).prefetch(2)
    stats = await measure(dataset.batch(4, drop_remainder=True))
    assert [each.elements for each in stats.stages] == [12, 11, 11, 11, 11, 2, 2]
    assert stage(stats, "divide").counts == {"failed": 1}
    assert stage(stats, "batch").counts == {"dropped": 3}
    assert stage(stats, "map(waits)").working > 10 * DELAY
    assert stage(stats, "batch").starved > 10 * DELAY
    assert stage(stats, "divide").queue_fill is None


async def test_a_buffer_before_a_slow_consumer_is_full_and_blocked():
    prefetch = stage(await measure(NUMBERS.prefetch(2), waits), "prefetch")
    assert prefetch.queue_fill > 0.5
    assert prefetch.blocked > 5 * DELAY


async def test_tuned_settings_are_shown():
    stats = await measure(NUMBERS.map(waits, AUTOTUNE))
    calls = stage(stats, "map(waits)").settings["num_parallel_calls"]
    assert f"num_parallel_calls={calls}" in str(stats)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("async source", "make the source faster"),
        ("async map", "num_parallel_calls=AUTOTUNE"),
        ("threads", "distribute()"),
        ("filter", "filter_parallelization"),
        ("rate limit", "a higher limit"),
        ("interleaved stream", "several inputs at once"),
    ],
)
async def test_advice_fits_the_stage(case, words):
    advice = (await measure(SLOW[case])).advice
    assert words in advice and "'slow' (test_statistics.py:" in advice


async def test_a_reader_is_one_stage(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    stats = await measure(read_lines(tmp_path / "a.txt"))
    assert [(each.name, each.elements) for each in stats.stages] == [
        ("read_lines", 2),
        ("prefetch", 2),
    ]


@pytest.mark.parametrize("calls", [None, 1])
async def test_only_an_inline_function_is_warned_of_for_blocking_the_loop(calls):
    stats = await measure(Dataset.range(1).map(lambda _: time.sleep(0.11), calls, name="hog"))
    warned = [bool(re.match(r"stage 'hog' .* held the event loop", w)) for w in stats.warnings]
    assert warned == ([] if calls else [True])
    assert ("Warning: stage 'hog'" in str(stats)) == (not calls)


async def test_without_timing_no_bottleneck_is_named():
    stats = await measure(Dataset.range(2).map(waits).with_options(Options(statistics=False)))
    assert stats.bottleneck == "unknown"
    assert stage(stats, "map(waits)").elements == 2


async def test_an_unread_pipeline_has_statistics(tmp_path):
    it = NUMBERS.map(quick).open()
    assert "Nothing has been read yet" in str(it.stats())
    it.stats().to_html(tmp_path / "page.html")
    await it.aclose()


async def test_the_table_marks_branches_and_the_bottleneck():
    dataset = Dataset.zip(Dataset.range(1200, name="left"), inside(None))
    lines = str(await measure(dataset)).splitlines()
    width = lines[0].index("elements")
    assert lines[0].split() == ["stage", "elements", "working", "starved", "blocked", "queue"]
    assert [line[:width].rstrip() for line in lines[1:10]] == [
        "  + left",
        "  + range",
        "  | + range",
        "  | | map(quick)",
        "> | | slow",
        "  | interleave",
        "  zip",
        "  prefetch",
        "  consumer",
    ]
    assert lines[-1].startswith("Bottleneck: slow. ")


class Page(HTMLParser):
    """The tags and attributes of a page, and each piece of text with the classes around it."""

    def __init__(self, html):
        super().__init__()
        self.markup, self.texts, self._open = set(), [], []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.markup |= {tag, *dict(attributes)}
        if tag == "div":
            self._open.append(dict(attributes).get("class", ""))

    def handle_endtag(self, tag):
        if tag == "div":
            self._open.pop()

    def handle_data(self, text):
        self.texts.append((text, " ".join(self._open).split()))

    def names(self, within="aio-card"):
        return [text for text, around in self.texts if {"aio-name", within} <= set(around)]


async def test_the_page_draws_branches_inner_datasets_and_the_bottleneck(tmp_path):
    stats = await measure(Dataset.zip(Dataset.range(99, name="left"), inside(None)))
    stats.to_html(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    page = Page(html)
    assert page.names() == [*(each.name for each in stats.stages), "consumer"]
    assert page.names("aio-bottleneck") == ["slow"]
    assert page.names("aio-inner") == ["range", "map(quick)", "slow"]
    assert page.names("aio-branches")[-1] == "interleave"
    assert not page.markup & {"script", "link", "img", "src", "href"}
    assert "url(" not in html and "@import" not in html
    assert stats._repr_html_() in html


async def test_names_stay_text():
    name = '<i id="x">a &amp; b</i>'
    dataset = Dataset.range(1).map(waits, name=name).map(quick, name="bell\a\n")
    stats = await measure(dataset)
    for html in (stats._repr_html_(), dataset._repr_html_()):
        page = Page(html)
        assert page.names()[1:3] == [name, "bell\\x07\\n"]
        assert page.markup <= {"div", "b", "style", "class", "title"}
    assert "\a" not in str(stats)


def test_a_notebook_draws_the_optimized_plan():
    page = Page(Dataset.zip(*[NUMBERS] * 4).map(sum).batch(2)._repr_html_())
    assert page.names("aio-group") == ["range"] * 4
    assert page.names()[4:] == ["zip", "map(sum)", "batch", "prefetch"]
    tags = [text for text, around in page.texts if "aio-tag" in around]
    assert tags == ["map_and_batch_fusion", "parallel_batch", "inject_prefetch"]


@pytest.mark.parametrize(
    ("dataset", "shown"), [(NUMBERS.batch(5), "3/3"), (NUMBERS.filter(bool), "11it")]
)
async def test_progress_has_a_total_where_it_is_known(dataset, shown, capsys):
    assert len(await dataset.progress("loading").to_list()) == len(await dataset.to_list())
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("loading") and shown in last
