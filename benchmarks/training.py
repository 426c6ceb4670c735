"""The data, functions and models of the rows that feed a trainer."""

import gzip
import io
import json
import math
import random
import sysconfig
import tarfile
import zlib
from pathlib import Path

import numpy as np

from benchmarks import files

FILES = 32
LENGTH = 2048
SIDE = 224
DOCUMENTS = 500
COUNTRIES = {name: number for number, name in enumerate(["de", "fr", "in", "jp", "us", "br"])}


def write_copies(folder, lines):
    data = gzip.compress("".join(json.dumps(line) + "\n" for line in lines).encode(), 3)
    for number in range(FILES):
        (folder / f"{number:02}.jsonl.gz").write_bytes(data)


def click_events(size):
    rng, countries = random.Random(0), list(COUNTRIES)
    for number in range(size // FILES):
        yield {
            "user": f"user-{rng.randrange(10**6)}",
            "item": f"item-{rng.randrange(10**5)}",
            "time": 1_700_000_000 + 7 * number,
            "country": rng.choice(countries),
            "seconds": round(rng.expovariate(0.1), 2),
            "clicked": rng.random() < 0.3,
            "bot": rng.random() < 0.1,
        }


@files.cached
def clicks(folder, size):
    write_copies(folder, click_events(size))


def is_human(event):
    return not event["bot"]


def featurize(event):
    return {
        "user": zlib.crc32(event["user"].encode()) % 65_536,
        "item": zlib.crc32(event["item"].encode()) % 65_536,
        "hour": event["time"] // 3600 % 24,
        "country": COUNTRIES[event["country"]],
        "seconds": math.log1p(event["seconds"]),
        "label": int(event["clicked"]),
    }


def texts(size):
    """Pieces of Python's standard library, of 3,000 characters."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in modules)
    return [source[n % DOCUMENTS * 3000 :][:3000] for n in range(size // FILES)]


@files.cached
def corpus(folder, size):
    write_copies(folder, ({"text": text} for text in texts(size)))


@files.cached
def gpt2(folder, _):
    from tokenizers import Tokenizer

    Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))


class Tokenize:
    def __init__(self):
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(gpt2(1)[0])

    def __call__(self, document):
        return np.array(self.tokenizer.encode(document["text"]).ids, np.int32)


@files.cached
def photo_tars(folder, size):
    pictures = [Path(path).read_bytes() for path in files.photos(files.PHOTOS)]
    for shard in range(FILES):
        with tarfile.open(folder / f"{shard:02}.tar", "w") as tar:
            for number in range(shard, size, FILES):
                members = {"cls": b"%d" % (number % 1000), "jpg": pictures[number % len(pictures)]}
                for suffix, data in members.items():
                    (info := tarfile.TarInfo(f"{number:06}.{suffix}")).size = len(data)
                    tar.addfile(info, io.BytesIO(data))


def random_box(width, height):
    side = int(min(width, height) * random.uniform(0.6, 1))
    left, top = random.randrange(width - side + 1), random.randrange(height - side + 1)
    return left, top, left + side, top + side


def crop_with_pillow(item):
    from PIL import Image

    path, label = item
    with Image.open(path) as image:
        cropped = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, random_box(*image.size))
    return {"image": np.array(cropped), "label": label}


def crop_quickly(data, label):
    import cv2
    import simplejpeg

    image = simplejpeg.decode_jpeg(data)
    left, top, right, bottom = random_box(image.shape[1], image.shape[0])
    return {"image": cv2.resize(image[top:bottom, left:right], (SIDE, SIDE)), "label": label}


def crop_file(item):
    path, label = item
    return crop_quickly(Path(path).read_bytes(), label)


def crop_sample(sample):
    return crop_quickly(sample["jpg"], int(sample["cls"]))


def trainer(kind, device):
    """A function that takes one step on a batch. Without a GPU the models are tiny."""
    import torch
    from torch import nn

    is_real = device == "cuda"
    width, depth = (512, 4) if is_real else (16, 1)
    if kind == "image" and is_real:
        from torchvision.models import resnet50

        model = resnet50().to(memory_format=torch.channels_last)
    elif kind == "image":
        model = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.Flatten(), nn.Linear(8 * 14 * 14, 1000))
    else:
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0, batch_first=True)
        body = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        model = nn.Sequential(nn.Embedding(65_536, width), body, nn.Linear(width, 1000))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1e-3, momentum=0.9)

    def step(batch):
        with torch.autocast(device, torch.bfloat16, enabled=is_real):
            if kind == "image":
                scores, labels = model(batch["image"].permute(0, 3, 1, 2) / 255), batch["label"]
            elif kind == "tokens":
                tokens = batch["tokens"][:, : None if is_real else 64].long()
                scores, labels = model(tokens).flatten(0, 1), tokens.flatten() % 1000
            else:
                fields = torch.stack(
                    [batch[name] for name in ("user", "item", "hour", "country")], 1
                )
                scores, labels = model(fields).mean(1), batch["label"]
            loss = nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step
