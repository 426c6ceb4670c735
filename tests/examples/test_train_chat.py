"""examples/train_chat.py, with a model and a tokenizer that are made here."""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aiodata

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_chat.py"
GUIDE = EXAMPLE.parents[1] / "docs" / "fine-tuning.md"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {% if m.role == 'user' %}{{ m.content }}</s>{% else %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def tokenizer(example):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    chats = (example["made_up"](number)["messages"] for number in range(100))
    texts = (f"{each['role']}: {each['content']}" for chat in chats for each in chat)
    (trained := ByteLevelBPETokenizer()).train_from_iterator(texts, 400, 2, False, ["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(
        folder := tmp_path_factory.mktemp("model")
    )
    tokenizer.save_pretrained(folder)
    return folder


def test_only_the_answers_count_in_the_loss(example, tokenizer):
    row = example["tokenize"](tokenizer, chat := example["made_up"](2))
    answers = [each["content"] for each in chat["messages"][1::2]]
    counted = tokenizer.decode(row["input_ids"][row["loss_mask"] == 1])
    assert counted == "".join(f" {answer}</s>" for answer in answers)


async def test_the_guide_runs_as_written(example, tokenizer, model, tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    chats = (json.dumps(example["made_up"](number)) + "\n" for number in range(60))
    (tmp_path / "chats.jsonl").write_text("".join(chats))
    model = transformers.AutoModelForCausalLM.from_pretrained(model)
    names = {"aiodata": aiodata, "tokenizer": tokenizer, "model": model, "steps": 3}
    guide = GUIDE.read_text().partition("## From a Hugging")[0].replace("2048", "128")
    for source in re.findall(r"(?ms)^```python\n(.*?)^```", guide):
        code = compile(source, GUIDE, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if running := eval(code, names):
            await running
    assert (tmp_path / "checkpoints/checkpoint-3").exists()
    whole, mended = ([batch["id"] for batch in names[n].take(4)] for n in ("packed", "mended"))
    assert (whole[2], mended[:3]) == (names["bad"]["id"], [*whole[:2], whole[3]])


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_a_killed_run_resumes_exactly_and_a_bad_step_can_be_left_out(
    example, model, tmp_path, capsys
):
    settings = [f"--model={model}", "--length=128", "--rows=8", "--learning-rate=0.01"]
    settings += ["--steps=60", "--save-every=10"]

    def run(name, *more):
        example["main"](example["parse"]([str(tmp_path / name), *settings, *more]))
        return capsys.readouterr().out

    def logged(name, key):
        state = json.loads((tmp_path / name / "checkpoint-60/trainer_state.json").read_text())
        return [entry[key] for entry in state["log_history"] if key in entry]

    command = [sys.executable, "-u", EXAMPLE, tmp_path / "killed", *settings]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        losses = (line for line in process.stdout if "'loss'" in line)
        assert len(list(zip(range(23), losses, strict=False))) == 23
        process.kill()
    assert not (tmp_path / "killed/checkpoint-60").exists()
    shutil.copytree(tmp_path / "killed/tokens", tmp_path / "whole/tokens")
    assert run("killed").count("'loss'") <= 40
    run("whole")
    assert logged("killed", "loss") == pytest.approx(logged("whole", "loss"), abs=1e-3)
    assert logged("whole", "eval_loss")[-1] < logged("whole", "loss")[0] / 2
    assert max(path.stat().st_size for path in tmp_path.glob("*/*/data.pt")) < 50_000

    before, bad, after = (run("whole", f"--show={step}") for step in (54, 55, 56))
    assert bad.startswith("Step 55 is batch 55, with the chats [[")
    assert run("whole", "--show=54", "--skip=55") == before
    assert run("whole", "--show=55", "--skip=55") == after.replace("Step 56", "Step 55")
    shutil.rmtree(tmp_path / "killed/checkpoint-60")
    run("killed", "--skip=55")
    skipped, whole = logged("killed", "loss"), logged("whole", "loss")
    assert skipped[:54] == pytest.approx(whole[:54], abs=1e-3)
    assert skipped[54] != pytest.approx(whole[54], abs=1e-3)
