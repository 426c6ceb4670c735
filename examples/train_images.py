"""Train a small image classifier on a folder for each class, or on tars, local or remote.

    python examples/train_images.py "photos/*/*" /tmp/classifier.pt
    python examples/train_images.py "s3://bucket/photos/*.tar" /tmp/classifier.pt --classes 10

Kill it at any time and run it again, with any number of workers. Every step holds the same pixels
as in a run that was never stopped. A sample in a tar has `jpg`, and its class's number as `cls`.
"""

import argparse
import io
import logging
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import torch
from PIL import Image, ImageOps
from torch import nn

import aiodata
from aiodata import AUTOTUNE, Dataset, Options
from aiodata.integrations.torch import to_torch

SHARES = [0.9, 0.1]


def decode(data):
    """Upright RGB pixels. Raises `OSError` for a file that is cut short, or is no image."""
    if b"Exif\0\0" not in data:  # which may say that it is rotated
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(data)
    with Image.open(io.BytesIO(data)) as image:
        return np.array(ImageOps.exif_transpose(image).convert("RGB"))


def square(sample, side, share=1.0, place=(0.5, 0.5), flip=False):
    """A square whose side is `share` of the image's shorter one, resized to `side`."""
    image = decode(sample["jpg"])
    size = max(int(share * min(image.shape[:2])), 1)
    top, left = ((np.array(image.shape[:2]) - size) * place).astype(int)
    image = cv2.resize(image[top : top + size, left : left + size], (side, side))
    return {"image": cv2.flip(image, 1) if flip else image, "label": int(sample["cls"])}


def augment(sample, rng, side):
    return square(sample, side, rng.uniform(0.6, 1), rng.random(2), rng.random() < 0.5)


def from_folders(pattern):
    """The samples to train on, with each class equally likely; those held out; the classes."""
    paths = Dataset.list_files(pattern)
    classes = {name: n for n, name in enumerate(sorted({Path(p).parent.name for p in paths}))}

    def label(path):
        return classes[Path(path).parent.name]

    def sample(file):  # With its path, an error can name the file.
        return {"path": file["path"], "jpg": file["data"], "cls": label(file["path"])}

    train, held_out = paths.split(SHARES)
    labels = np.array([label(path) for path in train])
    drawn = aiodata.read_files(train).weighted_sample(1 / np.bincount(labels)[labels], seed=0)
    return drawn.map(sample), aiodata.read_files(held_out).map(sample), len(classes)


def from_tars(pattern, classes):
    def part(samples, number):
        return samples.split(SHARES, key=lambda sample: sample["__key__"])[number]

    samples = aiodata.read_webdataset(pattern)
    return part(samples.block_shuffle(seed=0), 0), part(samples, 1), classes


def pipelines(args):
    is_tars = args.files.endswith(".tar")
    train, held_out, classes = (
        from_tars(args.files, args.classes) if is_tars else from_folders(args.files)
    )

    def batches(images):
        if is_tars:  # Each copy reads its own tars, and a batch should draw on all.
            ds = images.distribute(args.workers, shards=args.shards).batch(args.batch)
        else:
            ds = images.batch(args.batch).distribute(args.workers, shards=args.shards)
        ds = ds.ignore_errors(OSError)  # It logs the name of each file that it skips.
        return ds.with_options(Options(checkpoint="positions"))  # and no pixels

    return (
        batches(train.repeat().random_map(partial(augment, side=args.side), seed=0)),
        batches(held_out.map(partial(square, side=args.side))),
        classes,
    )


def small_model(classes):
    layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def scores(model, batch):
    """Pixels travel as bytes, and become floats on the model's device."""
    return model(batch["image"].permute(0, 3, 1, 2) / 127.5 - 1)


@torch.no_grad()
def validate(model, batches):
    right = count = 0
    for batch in batches:
        right += (scores(model, batch).argmax(1) == batch["label"]).sum().item()
        count += len(batch["label"])
    print(f"Held out: {right} of {count} right", flush=True)


def main(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, held_out, classes = pipelines(args)
    torch.manual_seed(0)
    model = small_model(classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    step, resume = 0, None
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step, resume = saved["step"], saved["data"]
        print(f"Resuming after step {step}")

    with train.apply(to_torch(device)).open_sync(resume=resume) as it:
        while step < args.steps:
            batch, step = next(it), step + 1
            loss = nn.functional.cross_entropy(scores(model, batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            pixels = zlib.crc32(batch["image"][:, 0].cpu().numpy().tobytes())
            print(f"Step {step}: loss {loss.item():.5f}, pixels {pixels:x}", flush=True)
            if step % args.save_every == 0 or step == args.steps:
                # One file holds the model and the place in the data, so they always agree.
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saved |= {"step": step, "data": it.checkpoint()}
                torch.save(saved, buffer := io.BytesIO())
                aiodata.save_checkpoint(args.checkpoint, buffer.getvalue())
                print(f"Saved step {step}, with {len(saved['data'])} bytes for the data")
    validate(model, held_out.apply(to_torch(device)))


def arguments(given=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", help="a pattern for the images, or for the tars")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--classes", type=int, default=1000, help="in the tars")
    parser.add_argument("--side", type=int, default=224, help="pixels")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, default=AUTOTUNE, help="processes")
    parser.add_argument("--shards", type=int, default=8, help="the most processes that can be used")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    args = parser.parse_args(given)
    if min(args.side - 6, args.batch, args.steps, args.save_every) < 1:
        parser.error("--side must be at least 7, and --batch, --steps and --save-every at least 1")
    return args


if __name__ == "__main__":
    logging.basicConfig()
    main(arguments())
