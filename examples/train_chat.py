"""Fine-tune a chat model with Hugging Face's Trainer, on packed conversations.

    python examples/train_chat.py /tmp/chat --data chats.jsonl

A line of the data looks like {"id": 1, "messages": [{"role": "user", "content": "Hi"}, ...]}.
Without data, this makes up sums. The folder belongs to one model and one set of data, whose tokens
it keeps. Kill the run at any time and start it again, and the steps are the same. It also runs
under torchrun.

If the loss leaps at step 57, `--show 57` names the batch and its conversations. Delete the
checkpoints from that step on, and go on with `--skip BATCH`.
"""

import argparse
import asyncio
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import aiodata
from aiodata import Dataset
from aiodata.integrations.huggingface import to_causal_lm
from aiodata.integrations.torch import gather_checkpoints

DATA_STATE = "data.pt"


def made_up(number):
    messages = []
    for a, b in np.random.default_rng(number).integers(50, size=(1 + number % 3, 2)):
        messages.append({"role": "user", "content": f"What is {a} plus {b}?"})
        messages.append({"role": "assistant", "content": f"That makes {a + b}."})
    return {"id": number, "messages": messages}


def tokenize(tokenizer, chat):
    """Only the assistant's turns count in the loss, each with the token that ends it."""
    render, messages = partial(tokenizer.apply_chat_template, tokenize=False), chat["messages"]
    text = render(messages)
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ends = np.array([end for _, end in tokens["offset_mapping"]])
    mask = np.zeros(len(ends), np.int8)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = render(messages[:turn], add_generation_prompt=True)
            answered = render(messages[: turn + 1])
            if not (text.startswith(answered) and answered.startswith(prompt)):
                raise ValueError(f"the template rewrites earlier turns of chat {chat['id']}")
            mask[(ends > len(prompt)) & (ends <= len(answered))] = 1
    ids = np.array(tokens["input_ids"], np.int32)
    return {"id": chat["id"], "input_ids": ids, "loss_mask": mask}


def tokenized(args, tokenizer):
    path = args.folder / "tokens"
    try:
        return Dataset.load(path)
    except FileNotFoundError:
        chats = aiodata.read_jsonl(args.data) if args.data else Dataset.range(400).map(made_up)
        rows = chats.map(partial(tokenize, tokenizer)).distribute()
        fitting = rows.filter(lambda row: row["loss_mask"][: args.length].any())
        asyncio.run(fitting.save(path))
        return Dataset.load(path)


def pipelines(tokens, args):
    """Endless numbered batches for this rank, and those of the hold-out."""

    def batches(rows):
        return rows.pack(args.length, "best_fit", bins=16, overlong="truncate").batch(args.rows)

    train, held_out = tokens.split([0.95, 0.05])
    # Each epoch packs into another number of rows, so the run is counted in steps.
    numbered = batches(train.global_shuffle(seed=0).repeat().auto_shard()).enumerate(1)
    return numbered.filter(lambda number, _: number not in args.skip), batches(held_out)


class PackedTrainer(transformers.Trainer):
    """Takes the pipelines' batches as they are."""

    def get_train_dataloader(self):
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset=None):
        return self.eval_dataset


class SaveData(transformers.TrainerCallback):
    """Its file is written last, so it also shows that a checkpoint is whole."""

    def __init__(self, iterator):
        self.iterator = iterator

    def on_save(self, args, state, control, **_):
        states = gather_checkpoints(self.iterator)
        if state.is_world_process_zero:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            torch.save(states, unfinished := folder / "data.partial")
            unfinished.replace(folder / DATA_STATE)


def main(args):
    settings = transformers.TrainingArguments(
        args.folder,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        logging_steps=1,
        save_steps=args.save_every,
        eval_strategy="steps",
        eval_steps=args.save_every,
        ignore_data_skip=True,  # The pipeline resumes by itself.
        use_cpu=not torch.accelerator.is_available(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    with settings.main_process_first():
        train, held_out = pipelines(tokenized(args, tokenizer), args)
    if args.show:
        [(number, batch)] = train.skip(args.show - 1).take(1)
        print(f"Step {args.show} is batch {number}, with the chats {batch['id']}")
        return

    saved = [path.parent for path in args.folder.glob(f"checkpoint-*/{DATA_STATE}")]
    last = max(saved, key=lambda folder: int(folder.name.partition("-")[2]), default=None)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    batches = train.map(lambda _, batch: batch).apply(to_causal_lm())
    batches = batches.with_options(aiodata.Options(checkpoint="positions"))  # no read-ahead in it
    with batches.open_sync(resume=last and torch.load(last / DATA_STATE, weights_only=True)) as it:
        PackedTrainer(
            model,
            settings,
            train_dataset=it,
            eval_dataset=held_out.apply(to_causal_lm()),
            processing_class=tokenizer,
            callbacks=[SaveData(it)],
        ).train(last and str(last))


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the tokens and the checkpoints")
    parser.add_argument("--data", metavar="FILES", help="JSON Lines")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME_OR_FOLDER"
    )
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--rows", type=int, default=2, help="in a batch, on each rank")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--show", type=int, metavar="STEP", help="print its chats, and stop")
    parser.add_argument("--skip", type=int, nargs="+", default=[], metavar="BATCH")
    args = parser.parse_args(arguments)
    if min(args.steps, args.save_every, 1 if args.show is None else args.show) < 1:
        parser.error("--steps, --save-every and --show must be at least 1")
    return args


if __name__ == "__main__":
    main(parse())
