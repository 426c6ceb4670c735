import io

import numpy as np
import pytest

from aiodata import CheckpointError, Dataset, ShardingError, stateless
from aiodata.testing import assert_contract, assert_partition

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),  # more workers than cores
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

OPENED = []


@pytest.fixture(autouse=True)
def _imports():
    global datasets, from_dataset, to_causal_lm
    import datasets

    from aiodata.integrations.huggingface import from_dataset, to_causal_lm


def table(count=24):
    columns = {
        "id": list(range(count)),
        "text": [f"row {n}" for n in range(count)],
        "tokens": [[n] * (1 + n % 3) for n in range(count)],
        "pair": [[n / 2, 1.0] for n in range(count)],
    }
    return datasets.Dataset.from_dict(columns)


def numbers(parts):
    for part in parts:
        OPENED.append(part)
        yield from ({"id": 6 * part + n} for n in range(6))


def stream():
    OPENED.clear()
    return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"parts": [0, 1, 2, 3]})


def ids(rows):
    return [int(row["id"]) for row in rows]


def longest(batch):
    return {"longest": [max(map(len, batch["tokens"]))] * len(batch["id"])}


def with_nulls():
    return datasets.Dataset.from_dict({"id": [1, None, 3], "more": [{"a": [1]}, None, {"a": []}]})


def of_many_types():
    value, of = datasets.Value, datasets.List
    features = {
        "small": value("int8"), "large": value("uint32"), "half": value("float16"),
        "flag": value("bool"), "flags": of(value("bool")), "fixed": of(value("float64"), length=2),
        "long": datasets.LargeList(value("int32")), "label": datasets.ClassLabel(names=["a", "b"]),
    }  # fmt: skip
    rows = [
        (-n, 2**31 + n, np.float16(n / 4), n > 1, [True] * n, [n / 3, 1], [n] * n, n % 2)
        for n in range(5)
    ]
    columns = dict(zip(features, map(list, zip(*rows, strict=True)), strict=True))
    whole = datasets.Dataset.from_dict(columns, datasets.Features(features))
    return datasets.concatenate_datasets([whole.select(range(2, 5)), whole.select([]), whole])


def described(rows):
    def describe(value):
        return type(value), getattr(value, "dtype", None), value

    return [repr([(key, *describe(value)) for key, value in row.items()]) for row in rows]


@pytest.mark.parametrize(
    "make",
    [
        table,
        with_nulls,
        of_many_types,
        lambda: of_many_types().with_format("numpy"),
        lambda: of_many_types().with_format("torch"),
        lambda: table().remove_columns("text").with_format("numpy", dtype=np.float16),
        lambda: table().shuffle(seed=1).with_format("torch", columns=["tokens", "id"]),
        lambda: table().select([]),
        lambda: table().shuffle(seed=0).select(range(3, 20)),
        lambda: datasets.concatenate_datasets([table(3), table(5)]),
        lambda: table().with_format(None, columns=["text", "id"]),
        lambda: table().with_format("numpy"),
        lambda: table().with_format("torch"),
        lambda: table().with_format("torch", columns=["tokens"], output_all_columns=True),
        lambda: with_nulls().select_columns("id").with_format("numpy"),
        lambda: table().with_transform(longest),
    ],
)
def test_rows_are_those_that_indexing_gives(make):
    ds = make()
    source = from_dataset(ds)
    assert described(source) == described(ds[n] for n in range(len(ds)))
    assert source.cardinality() == len(ds)
    for column in next(iter(ds), ()):
        by_row = Dataset.from_sequence([{column: row[column]} for row in source])
        if ds.format["type"] != "custom":
            for size in (1, 3):
                assert batched(from_dataset(ds.select_columns(column)), size) == batched(
                    by_row, size
                )


def batched(ds, size):
    try:
        return described(ds.global_shuffle(seed=0).batch(size))
    except ValueError as error:
        return str(error)


def test_a_table_stays_in_columns_up_to_its_batches():
    ds = from_dataset(table().remove_columns("tokens")).global_shuffle(seed=0).batch(5)
    assert "columnar_batching" in ds.explain()
    with ds.open_sync() as it:
        next(it)
        state, rest = it.checkpoint(), described(it)
    assert described(ds.open_sync(resume=state)) == rest


def test_a_later_set_format_does_not_reach_the_source():
    source = from_dataset(ds := table())
    ds.set_format("numpy", columns=["id"])
    assert list(source) == table().to_list()


def test_an_image_that_cannot_be_decoded_is_one_failed_element():
    from PIL import Image

    Image.new("L", (2, 3)).save(png := io.BytesIO(), "png")
    images = [{"bytes": data, "path": None} for data in (png.getvalue(), b"?", png.getvalue())]
    ds = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    assert [row["image"].size for row in from_dataset(ds).ignore_errors()] == [(2, 3)] * 2


def test_a_worker_reads_only_its_own_rows_of_a_shuffled_table():
    read = []
    ds = table().with_transform(lambda batch: read.extend(batch["id"]) or batch)
    own = ids(from_dataset(ds).global_shuffle(seed=0).auto_shard(4, 1))
    assert read == own and len(own) == 6


def test_a_worker_opens_only_its_own_shards_of_a_stream():
    ds = from_dataset(stream().map(lambda row: row)).auto_shard(2, 1)
    assert "AUTO chose FILE" in ds.explain()
    assert ids(ds) == [*range(6, 12), *range(18, 24)]
    assert OPENED == [1, 3]


STREAMS = {
    "generator": stream,
    "arrow": lambda: table().to_iterable_dataset(4),
    "formatted": lambda: table().to_iterable_dataset(4).with_format("numpy"),
    "filtered": lambda: stream().filter(lambda row: row["id"] % 5),
    "take": lambda: stream().take(9),
    "skip": lambda: stream().skip(9),
    "with_indices": lambda: stream().map(lambda row, n: {"n": n}, with_indices=True),
    "interleaved": lambda: datasets.interleave_datasets([stream(), stream().skip(15)]),
    "last batch dropped": lambda: stream().map(
        stateless(dict), batched=True, batch_size=8, drop_last_batch=True
    ),
    "by batch": lambda: table().to_iterable_dataset(4).map(longest, batched=True, batch_size=5),
    "filtered by batch": lambda: stream().filter(
        lambda batch: [n > min(batch["id"]) for n in batch["id"]], batched=True, batch_size=4
    ),
    "batches": lambda: stream().batch(4),
    "held out": lambda: stream().shuffle(seed=0, buffer_size=5).take(9),
}


@pytest.mark.parametrize("kind", STREAMS)
async def test_a_stream_gives_its_own_rows_on_any_number_of_workers(kind):
    ds = STREAMS[kind]()
    assert described(await from_dataset(ds).to_list()) == described(ds)
    for workers in (2, 5):
        await assert_partition(from_dataset(ds), num_workers=workers)


def test_a_batched_function_that_is_marked_stateless_leaves_each_worker_its_own_shards():
    keeps = stateless(lambda batch: [n % 2 == 0 for n in batch["id"]])
    marked = stream().map(stateless(lambda batch: batch), batched=True).filter(keeps, batched=True)
    assert ids(from_dataset(marked).auto_shard(2, 1)) == [6, 8, 10, 18, 20, 22]
    assert OPENED == [1, 3]


def test_the_rows_that_a_stream_holds_out_are_the_same_in_each_epoch():
    shuffled = stream().shuffle(seed=0, buffer_size=5)
    for part in (shuffled.skip(9).shuffle(seed=1), stream().skip(9).shuffle(seed=1)):
        source = from_dataset(part)
        assert all(sorted(ids(source)) == sorted(ids(part)) for _ in range(3))


def test_a_stream_of_tables_gives_a_table_for_each_row():
    rows = list(from_dataset(table(4).to_iterable_dataset(2).with_format("arrow")))
    assert [row["id"].to_pylist() for row in rows] == [[0], [1], [2], [3]]


SHUFFLED = {
    "table": lambda: from_dataset(table()).global_shuffle(seed=0),
    "stream": lambda: from_dataset(stream()).shuffle(5, seed=0),
    "shuffled stream": lambda: from_dataset(stream().shuffle(seed=0, buffer_size=4)),
    "shuffled whole": lambda: from_dataset(stream().take(24).shuffle(seed=0, buffer_size=4)),
    "shuffled, batched": lambda: from_dataset(stream().shuffle(seed=0).map(dict, batched=True)),
    "shuffled arrow": lambda: from_dataset(table().to_iterable_dataset(4).shuffle(seed=0)),
}


@pytest.mark.parametrize("kind", SHUFFLED)
async def test_the_contract_is_kept(kind):
    await assert_contract(SHUFFLED[kind])


@pytest.mark.parametrize("kind", SHUFFLED)
def test_each_epoch_has_every_row_in_a_new_order(kind):
    first, second, again = (ids(SHUFFLED[kind]().open_sync(epoch=epoch)) for epoch in (0, 1, 1))
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second == again


@pytest.mark.parametrize("kind", SHUFFLED)
def test_two_workers_resume_exactly_and_on_three(kind):
    seen, states = [], []
    for index in range(2):
        with SHUFFLED[kind]().auto_shard(2, index).open_sync(epoch=1) as it:
            seen += ids(next(it) for _ in range(4 + 3 * index))
            states.append(it.checkpoint())
            rest = ids(it)
        assert ids(SHUFFLED[kind]().auto_shard(2, index).open_sync(resume=states[-1])) == rest
    for index in range(3):
        seen += ids(SHUFFLED[kind]().auto_shard(3, index).open_sync(resume=states))
    assert sorted(seen) == list(range(24))


def test_a_resume_does_not_open_the_shards_that_were_finished():
    with from_dataset(stream()).open_sync() as it:
        assert ids(next(it) for _ in range(14)) == list(range(14))
        state = it.checkpoint()
    assert ids(from_dataset(stream()).open_sync(resume=state)) == list(range(14, 24))
    assert set(OPENED) <= {2, 3}


def test_a_table_of_another_length_does_not_resume():
    with from_dataset(table()).open_sync() as it, pytest.raises(CheckpointError):
        from_dataset(table(25)).open_sync(resume=it.checkpoint())


@pytest.mark.parametrize("kind", ["generator", "arrow", "take"])
def test_loader_workers_do_not_split_a_stream_twice(kind):
    from torch.utils.data import DataLoader

    from aiodata.integrations.torch import TorchDataset

    ds = STREAMS[kind]()
    dataset = TorchDataset(from_dataset(ds))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    assert sorted(ids(loader)) == ids(ds)


def test_a_stream_that_differs_between_workers_is_not_sharded():
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(ShardingError, match="without a seed"):
        list(from_dataset(stream().shuffle()).auto_shard(2, 0))
    by_node = from_dataset(split_dataset_by_node(stream(), 0, 2))
    assert len(list(by_node)) == 12
    with pytest.raises(ShardingError, match="leave out split_dataset_by_node"):
        list(by_node.auto_shard(2, 0))


@pytest.mark.parametrize("streams", [False, True])
def test_a_snapshot_is_found_again_for_the_same_rows_only(tmp_path, streams):
    def cached(ds):
        source = from_dataset(ds.to_iterable_dataset(2) if streams else ds)
        return ids(source.snapshot(tmp_path))

    assert cached(table(4)) == cached(table(4)) == [0, 1, 2, 3]
    assert len(list(tmp_path.iterdir())) == 1
    assert cached(table(8).select(range(4, 8))) == [4, 5, 6, 7]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"the splits \['train'\]; pass one"):
        from_dataset(datasets.DatasetDict(train=table()))
    with pytest.raises(TypeError, match="must be a datasets"):
        from_dataset([1])


def tiny_model(architecture, attention):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(
        architecture, **sizes, bos_token_id=0, eos_token_id=0
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def chats(masked_by):
    """Documents, and the labels that each should have."""
    rng = np.random.default_rng(0)
    for number, length in enumerate([5, 9, 2, 14, 3, 7, 1, 11]):
        tokens, counts = rng.integers(1, 50, length), np.arange(length) >= length // 2
        labels = tokens if masked_by is None else np.where(counts, tokens, -100)
        row = {"id": number, "input_ids": tokens, "attention_mask": [1] * length}
        if masked_by is not None:
            row[masked_by] = labels if masked_by == "labels" else counts
        yield row, labels


@pytest.mark.parametrize("masked_by", [None, "labels", "assistant_masks"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_packed_loss_is_that_of_the_documents_one_by_one(architecture, attention, masked_by):
    import torch

    model, examples = tiny_model(architecture, attention), list(chats(masked_by))
    total = count = 0
    for row, labels in examples:
        scores = model(input_ids=torch.tensor(row["input_ids"])[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(
            scores, torch.tensor(labels[1:]), reduction="sum"
        )
        count += (labels[1:] != -100).sum()
    rows = Dataset.from_sequence([row for row, _ in examples]).pack(16, "best_fit")
    (batch,) = rows.batch(8).apply(to_causal_lm())
    assert len(batch["input_ids"]) > 1
    assert model(**batch).loss.item() == pytest.approx(total.item() / count, rel=1e-5)


def test_flash_attention_is_told_where_the_segments_of_all_rows_are():
    rows = Dataset.from_sequence([[1] * 9, [2]]).pack(4, padding_values=-1)
    (batch,) = rows.batch(3).apply(to_causal_lm())
    assert batch["cu_seq_lens_q"].tolist() == [0, 4, 8, 9, 10, 12]
    assert (batch["max_length_k"], batch["input_ids"].min()) == (4, 0)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"ids": [1, 2]}, "needs the field 'input_ids'"),
        ({"input_ids": [1, 2], "mask": [0, 1]}, "Name a mask 'loss_mask'"),
        ({"input_ids": [1, 2], "loss_mask": [0.5, 1]}, "only 0 and 1"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "tokenize without padding"),
    ],
)
def test_what_would_give_another_loss_is_refused(document, message):
    rows = Dataset.from_sequence([document]).pack(4)
    with pytest.raises(ValueError, match=message):
        list(rows.batch(1).apply(to_causal_lm()))
    with pytest.raises(TypeError, match="after pack and batch"):
        list(rows.apply(to_causal_lm()))
