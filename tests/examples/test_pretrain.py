"""examples/pretrain.py, with a tokenizer that is trained here."""

import os
import re
import runpy
import shutil
import signal
from pathlib import Path

import anyio
import pytest

import aiodata
from support.launching import torchrun

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain.py"
STEP = re.compile(r"Step (\d+): loss ([\d.]+), rows (\w+)")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def corpus(example, tmp_path_factory):
    """A folder with the example's files and a tokenizer.json."""
    from tokenizers import ByteLevelBPETokenizer

    folder = tmp_path_factory.mktemp("corpus")
    anyio.run(example["write_corpus"], folder)
    texts = [row["text"] for row in aiodata.read_jsonl(folder / "code").take(300)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 2000, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def steps_in(output):
    return {int(step): (float(loss), rows) for step, loss, rows in STEP.findall(output)}


@pytest.mark.timeout(900)
def test_two_ranks_are_killed_and_three_and_then_one_go_on_with_the_same_steps(corpus, tmp_path):
    def command(name, steps, workers=-1):
        if not (tmp_path / name).exists():
            shutil.copytree(corpus, tmp_path / name)
        settings = f"--tokenizer={corpus}", f"--steps={steps}", f"--workers={workers}"
        return EXAMPLE, tmp_path / name, *settings

    def finished(ranks, name, steps, workers=-1):
        with torchrun(ranks, *command(name, steps, workers)) as process:
            output = process.communicate(timeout=600)[0]
        assert process.returncode == 0
        return output

    with torchrun(2, *command("stopped", 10**6, workers=1)) as process:
        killed = ""
        while "Step 13:" not in killed:
            killed += (line := process.stdout.readline())
            assert line, killed
        os.kill(int(re.search(r"is process (\d+)", killed)[1]), signal.SIGKILL)
        killed += process.communicate(timeout=120)[0]
    assert process.returncode != 0
    reached = max(steps_in(killed))
    on_more_workers = finished(2, "stopped", reached + 3, workers=2)
    on_three = finished(3, "stopped", reached + 8)
    on_one = finished(1, "stopped", reached + 20)
    assert "from 2 ranks" in on_three
    assert f"Resuming after step {reached + 8}, from 3 ranks" in on_one

    whole = steps_in(finished(2, "whole", reached + 20))
    parts = [steps_in(output) for output in (killed, on_more_workers, on_three, on_one)]
    assert set().union(*parts) == set(whole)
    for part in parts:
        for step, (loss, rows) in part.items():
            assert (loss, rows) == (pytest.approx(whole[step][0], abs=2e-3), whole[step][1])
    assert whole[reached + 20][0] < whole[1][0] - 1


async def test_the_state_stays_under_64_kb_for_each_virtual_shard(example, corpus):
    tokenizer, shards = example["load_tokenizer"](str(corpus)), example["VIRTUAL_SHARDS"]
    rows = example["packed_rows"](corpus, tokenizer, 2048)
    async with rows.auto_shard(2, 0, virtual_shards=shards).distribute().batch(3).open() as it:
        for _ in range(150):
            await anext(it)
            assert len(await it.checkpoint()) < 64_000 * shards // 2
