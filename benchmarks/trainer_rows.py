"""Whole pipelines on every core, beside a DataLoader in which each worker does everything.

Batches are delivered on the GPU if there is one. The input grows with the number of cores. A rate
leaves out the first fifth of it, `start` is the seconds to the first batch, and `consumer` is the
trainer's own share of all cores' time.
"""

import gzip
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import aiodata
from aiodata.workers.cores import usable_cores
from benchmarks import files, training
from benchmarks.row import Row

CORES = usable_cores()
PHOTOS_IN_TARS = 4096


@dataclass
class Workload:
    name: str
    description: str
    size: int
    needs: str
    field: str  # its sum is the answer
    prepare: Callable
    expected: Callable  # how many rows or tokens, and that sum
    ours: Callable  # of the size and the number of passes
    theirs: Callable
    steps: int
    model: str = "image"


def device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def with_aiodata(workload, size, passes):
    from aiodata.integrations.torch import to_torch

    return workload.ours(size, passes).distribute().apply(to_torch(device()))


def with_dataloader(workload, size, passes):
    from torch.utils.data import DataLoader

    dataset, settings = workload.theirs(size, passes)
    target = device()
    for batch in DataLoader(dataset, num_workers=CORES, pin_memory=target == "cuda", **settings):
        yield {name: tensor.to(target, non_blocking=True) for name, tensor in batch.items()}


def by_workers(paths, passes, rows):
    """An iterable dataset in which each worker reads its own files."""
    from torch.utils.data import IterableDataset, get_worker_info

    def lines(own):
        for path in own * passes:
            with gzip.open(path, "rt") as file:
                yield from map(json.loads, file)

    class Rows(IterableDataset):
        def __iter__(self):
            return rows(lines(paths[get_worker_info().id :: CORES]))

    return Rows()


def synchronize():
    import torch

    if device() == "cuda":
        torch.ones(1, device="cuda").sum().item()


def read_all(trial, workload, loader):
    import torch

    warm_up, field = workload.expected(trial.size)[0] // 5, workload.field
    synchronize()
    total = torch.zeros((), dtype=torch.int64, device=device())
    seen, since, began = 0, None, time.perf_counter()
    for batch in loader(workload, trial.size, 1):
        if not seen:
            trial.record(start=time.perf_counter() - began)
        seen += batch[field].numel()
        total += batch[field].sum()
        if since is None and seen >= warm_up:
            since = seen, time.perf_counter(), time.process_time()
        now = time.perf_counter(), time.process_time()
    seconds = now[0] - since[1]
    trial.record(
        rate=(seen - since[0]) / seconds,
        seconds=time.perf_counter() - began,
        consumer=(now[1] - since[2]) / seconds / CORES,
    )
    return total.item()


def train(trial, workload, loader):
    step = training.trainer(workload.model, device())
    batches = iter((loader or with_aiodata)(workload, workload.size, 1000))
    if loader is None:
        batches, _ = itertools.repeat(next(batches)), batches.close()
    for batch in itertools.islice(batches, trial.size // 2):
        step(batch)
    synchronize()
    with trial.timed():
        taken = sum(step(batch) is None for batch in itertools.islice(batches, trial.size))
        synchronize()
    return taken


def rows(workload, on_two_cores, on_many):
    row = Row(
        workload.name,
        workload.description,
        workload.size,
        lambda size: workload.expected(size)[1],
        workload.prepare,
    )
    stepped = Row(
        f"{workload.name}-step",
        f"training steps on {workload.name}, beside those on a batch that is already there",
        workload.steps,
        lambda size: size,
        lambda _: workload.prepare(workload.size),
    )
    for each, run in ((row, read_all), (stepped, train)):
        register = partial(each.entrant, needs=workload.needs, workload=workload)
        register("aiodata", loader=with_aiodata)(run)
        register("DataLoader", "peer", loader=with_dataloader)(run)
    stepped.entrant("ready", "baseline", needs=workload.needs, workload=workload, loader=None)(
        train
    )
    if CORES > 2:
        row.target("aiodata", "DataLoader", at_least=on_many)
        stepped.target("aiodata", "ready", at_least=0.98)
    elif on_two_cores:
        row.target("aiodata", "DataLoader", at_least=on_two_cores)
        row.target("aiodata", at_most=0.05, metric="consumer")
    return row, stepped


def our_clicks(size, passes):
    events = aiodata.read_jsonl(training.clicks(size)).repeat(passes)
    return events.filter(training.is_human).map(training.featurize).batch(1024)


def their_clicks(size, passes):
    def features(events):
        return map(training.featurize, filter(training.is_human, events))

    return by_workers(training.clicks(size), passes, features), {"batch_size": 1024}


def clicks_answer(size):
    events = [event for event in training.click_events(size) if training.is_human(event)]
    return training.FILES * len(events), training.FILES * sum(e["clicked"] for e in events)


clicks, clicks_step = rows(
    Workload(
        "clicks",
        "32 gzip JSONL files, a filter, a few µs of Python a row, `batch(1024)`",
        max(1_600_000, 400_000 * CORES),
        "torch",
        "label",
        training.clicks,
        clicks_answer,
        our_clicks,
        their_clicks,
        steps=400,
        model="clicks",
    ),
    on_two_cores=1.8,
    on_many=2.5,
)


def our_text(size, passes):
    documents = aiodata.read_jsonl(training.corpus(size)).repeat(passes)
    return documents.map(training.Tokenize()).pack(training.LENGTH).batch(16)


def packed_by_hand(documents):
    fields, used, segment = np.zeros((3, training.LENGTH), np.int32), 0, 0
    for tokens in documents:
        while len(tokens):
            part, tokens = np.split(tokens, [training.LENGTH - used])
            segment += 1
            place = slice(used, used := used + len(part))
            fields[0, place], fields[1, place], fields[2, place] = (
                part,
                segment,
                np.arange(len(part)),
            )
            if used == training.LENGTH:
                yield dict(zip(("tokens", "segment_ids", "positions"), fields, strict=True))
                fields, used, segment = np.zeros_like(fields), 0, 0
    if used:
        yield dict(zip(("tokens", "segment_ids", "positions"), fields, strict=True))


def their_text(size, passes):
    tokenize = training.Tokenize()
    dataset = by_workers(
        training.corpus(size), passes, lambda rows: packed_by_hand(map(tokenize, rows))
    )
    return dataset, {"batch_size": 16}


def text_answer(size):
    documents = list(map(training.Tokenize(), ({"text": text} for text in training.texts(size))))
    tokens = np.concatenate(documents)
    return training.FILES * len(tokens), training.FILES * int(tokens.sum(dtype=np.int64))


text, text_step = rows(
    Workload(
        "text",
        "32 gzip JSONL files, GPT-2's tokenizer, packed to 2,048, `batch(16)`",
        1600 * CORES,
        "tokenizers",
        "tokens",
        training.corpus,
        text_answer,
        our_text,
        their_text,
        steps=120,
        model="tokens",
    ),
    on_two_cores=None,
    on_many=1.3,
)


def labelled_paths(size):
    paths = files.photos(files.PHOTOS)
    return [(paths[n % len(paths)], n % 1000) for n in range(size)]


def our_images(crop, size, passes):
    items = aiodata.Dataset.from_sequence(labelled_paths(size))
    return items.global_shuffle(seed=0).repeat(passes).map(crop).batch(256)


def their_images(crop, size, passes):
    from torch.utils.data import RandomSampler

    items = labelled_paths(size)

    class Images:
        def __getitem__(self, position):
            return crop(items[position])

    return Images(), {"batch_size": 256, "sampler": RandomSampler(items, num_samples=size * passes)}


def image_rows(name, description, needs, crop, size):
    workload = Workload(
        name,
        f"JPEG files of 500x375, shuffled, a random crop to 224 {description}, `batch(256)`",
        size * CORES,
        needs,
        "label",
        labelled_paths,
        lambda size: (size, sum(n % 1000 for n in range(size))),
        partial(our_images, crop),
        partial(their_images, crop),
        steps=40,
    )
    return rows(workload, on_two_cores=None, on_many=1.05)


images, images_step = image_rows("images", "in Pillow", "torch", training.crop_with_pillow, 2560)
fast_images = image_rows(
    "fast-images", "with simplejpeg and OpenCV", "cv2", training.crop_file, 4096
)[0]


def tars_and_passes(size, passes):
    stored = min(size, PHOTOS_IN_TARS)
    return training.photo_tars(stored), passes * (size // stored)


def our_photos(size, passes):
    paths, passes = tars_and_passes(size, passes)
    samples = aiodata.read_webdataset(paths).repeat(passes).shuffle(100, seed=0)
    return samples.map(training.crop_sample).batch(128)


def their_photos(size, passes):
    import webdataset

    paths, passes = tars_and_passes(size, passes)
    samples = webdataset.WebDataset(paths * passes, shardshuffle=False).shuffle(100)
    return samples.compose(partial(map, training.crop_sample)), {"batch_size": 128}


def photos_answer(size):
    stored = min(size, PHOTOS_IN_TARS)
    return size, size // stored * sum(n % 1000 for n in range(stored))


photos, photos_step = rows(
    Workload(
        "photos",
        "32 tars of JPEGs, shuffled, simplejpeg and OpenCV, `batch(128)`; webdataset in the peer",
        4096 * CORES,
        "cv2",
        "label",
        lambda size: tars_and_passes(size, 1),
        photos_answer,
        our_photos,
        their_photos,
        steps=80,
    ),
    on_two_cores=1.1,
    on_many=1.05,
)
