"""Train a small speech recognizer from a manifest, in batches bounded by padded seconds.

    python examples/train_speech.py /tmp/speech --manifest clips.jsonl

A line of the manifest looks like {"path": "a.flac", "seconds": 3.2, "text": "hi", "speaker": "7"},
with a path relative to the manifest. Without one, this makes up clips in which each letter is a
tone. Kill it at any time and run it again, with any number of workers: the steps are the same.
"""

import argparse
import io
import json
import zlib
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn

import aiodata
from aiodata.integrations.torch import to_torch

RATE = 16_000
WINDOW, HOP = 400, 320  # in samples
BLANK = 0  # the other classes are the bytes of the text


def make_up_clips(folder, count=400):
    if (manifest := folder / "clips.jsonl").exists():
        return manifest
    rng, lines = np.random.default_rng(0), []
    time = np.arange(RATE // 10) / RATE
    for number in range(count):
        letters = rng.integers(8, size=int(np.clip(rng.lognormal(2, 0.5), 2, 30)))
        tones = [np.sin(2 * np.pi * 400 * (n + 1) * time) * np.hanning(len(time)) for n in letters]
        wave = np.concatenate(tones) / 2 + rng.normal(0, 0.01, len(tones) * len(time))
        soundfile.write(folder / f"{number}.flac", wave, RATE)
        clip = {"path": f"{number}.flac", "seconds": len(wave) / RATE, "speaker": str(number % 40)}
        lines.append(json.dumps(clip | {"text": "".join("abcdefgh"[n] for n in letters)}) + "\n")
    (unfinished := folder / "clips.partial").write_text("".join(lines), encoding="utf-8")
    return unfinished.rename(manifest)


def read_clip(path):
    wave, rate = soundfile.read(path, dtype="float32", always_2d=True)
    if rate != RATE:
        raise ValueError(f"{path} has {rate} samples a second; resample it to {RATE}")
    return wave.mean(axis=1)


def decode(folder, rows):
    waves = [read_clip(folder / path) for path in rows["path"]]
    texts = [np.frombuffer(text.encode(), np.uint8) for text in rows["text"]]
    longest = max(WINDOW, *map(len, waves))
    return {
        "audio": np.stack([np.pad(wave, (0, longest - len(wave))) for wave in waves]),
        "samples": np.array([len(wave) for wave in waves]),
        "letters": np.concatenate(texts).astype(np.int64),
        "lengths": np.array([len(text) for text in texts]),
    }


def pipelines(manifest, seconds):
    def batches(rows):
        # Sorting comes before decoding, so a checkpoint holds lines of the manifest, and no sound.
        groups = rows.padded_batch(seconds, cost=itemgetter("seconds"), sort_window=500, seed=0)
        return groups.map(partial(decode, manifest.parent))

    rows = aiodata.read_jsonl(manifest).block_shuffle(seed=0)
    train, held_out = rows.split([0.9, 0.1], key=itemgetter("speaker"))
    return batches(train).repeat(), batches(held_out)


class Recognizer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(WINDOW // 2 + 1, width, 3, padding=1), nn.GELU(), nn.Conv1d(width, 256, 1)
        )

    def forward(self, audio, samples, letters, lengths):
        """The summed CTC loss. The frames of the padding do not count."""
        window = torch.hann_window(WINDOW)
        spectrum = torch.stft(audio, WINDOW, HOP, window=window, return_complex=True)
        scores = self.layers(spectrum.abs().log1p()).permute(2, 0, 1).log_softmax(-1)
        frames = samples // HOP + 1
        return nn.functional.ctc_loss(scores, letters, frames, lengths, BLANK, "sum", True)


@torch.no_grad()
def validate(model, batches):
    totals = [(model(**batch).item(), batch["lengths"].sum().item()) for batch in batches]
    if not totals:
        raise SystemExit("No speaker was held out: the manifest has too few of them.")
    loss, letters = map(sum, zip(*totals, strict=True))
    return loss / letters


def main(args):
    args.folder.mkdir(parents=True, exist_ok=True)
    train, held_out = pipelines(args.manifest or make_up_clips(args.folder), args.seconds)
    train = train.distribute(args.workers, shards=args.shards).apply(to_torch())
    train = train.with_options(aiodata.Options(checkpoint="positions"))  # and no sound

    torch.manual_seed(0)
    model = Recognizer()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    step, data, path = 0, None, args.folder / "checkpoint.pt"
    if path.exists():
        step, data, weights, moments = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        print(f"Resuming after step {step}", flush=True)

    with train.open_sync(resume=data) as it:
        while (step := step + 1) <= args.steps:
            batch = next(it)
            loss = model(**batch) / batch["lengths"].sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            padded, clips = batch["audio"].numel(), zlib.crc32(batch["audio"].numpy())
            print(
                f"Step {step}: loss {loss.item():.5f}, clips {clips:x}, {padded / RATE:.1f} s, "
                f"{batch['samples'].sum() / padded:.0%} sound",
                flush=True,
            )
            if step % args.save_every == 0 or step == args.steps:
                # One file holds the model and the place in the data, so they always agree.
                data = it.checkpoint()
                saved = step, data, model.state_dict(), optimizer.state_dict()
                torch.save(saved, buffer := io.BytesIO())
                aiodata.save_checkpoint(path, buffer.getvalue())
                print(f"Saved step {step}, with {len(data):,} bytes for the data", flush=True)
    print(f"Held-out loss {validate(model, held_out.apply(to_torch())):.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--manifest", type=Path)
    parser.add_argument("--seconds", type=float, default=15.0, help="in a batch, with its padding")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--shards", type=int, default=2, help="at least the most workers you use")
    parser.add_argument("--workers", type=int, default=aiodata.AUTOTUNE)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    args = parser.parse_args()
    if min(args.steps, args.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    main(args)
