"""TensorFlow and the webdataset package read what we write, and we read what they write."""

import json
import subprocess
import sys

import numpy as np
import pytest

import aiodata
from aiodata import Dataset

pytestmark = pytest.mark.heavy

CODECS = {"": None, "GZIP": "gzip", "ZLIB": "zlib"}
ROWS = [{"n": i - 2**40, "x": [i / 2, -1.0], "text": "é" * i} for i in range(2000)]

TENSORFLOW = """
import json, sys
import tensorflow as tf
folder, spec = sys.argv[1], {
    "n": tf.io.FixedLenFeature([], tf.int64),
    "x": tf.io.FixedLenFeature([2], tf.float32),
    "text": tf.io.FixedLenFeature([], tf.string),
}
seen = {}
for codec in ["", "GZIP", "ZLIB"]:
    files = sorted(tf.io.gfile.glob(f"{folder}/ours{codec}-?????-of-00002"))
    (batch,) = tf.data.TFRecordDataset(files, codec).batch(10_000)
    columns = [tf.io.parse_example(batch, spec)[name].numpy().tolist() for name in spec]
    seen[codec] = [{"n": n, "x": x, "text": text.decode()} for n, x, text in zip(*columns)]
    with tf.io.TFRecordWriter(f"{folder}/theirs{codec}", codec) as writer:
        for row in seen[codec]:
            example = tf.train.Example()
            example.features.feature["n"].int64_list.value.append(row["n"])
            example.features.feature["x"].float_list.value.extend(row["x"])
            example.features.feature["text"].bytes_list.value.append(row["text"].encode())
            writer.write(example.SerializeToString())
lines = tf.data.TextLineDataset(f"{folder}/lines.gz", "GZIP")
seen["lines"] = [line.decode() for line in lines.as_numpy_iterator()]
table = tf.data.experimental.CsvDataset(f"{folder}/table.csv", [tf.int64, tf.string], header=True)
seen["csv"] = [[int(n), text.decode()] for n, text in table.as_numpy_iterator()]
with open(f"{folder}/seen.json", "w") as file:
    json.dump(seen, file)
"""


async def test_tensorflow(tmp_path):
    for name, codec in CODECS.items():
        ds = Dataset.from_sequence(ROWS)
        await aiodata.write_tfrecord(ds, tmp_path / f"ours{name}", 2, compression=codec)
    await aiodata.write_lines(Dataset.from_sequence(["é", "", "c"]), tmp_path / "lines.gz", None)
    table = Dataset.from_sequence([{"n": 1, "text": 'a,"b"\nc'}])
    await aiodata.write_csv(table, tmp_path / "table.csv", None)
    subprocess.run([sys.executable, "-c", TENSORFLOW, tmp_path], check=True)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["lines"] == ["é", "", "c"]
    assert seen["csv"] == [[1, 'a,"b"\nc']]
    features = {
        "n": aiodata.FixedLenFeature([], np.int64),
        "x": aiodata.FixedLenFeature([2], np.float32),
        "text": aiodata.FixedLenFeature([], str),
    }
    for name in CODECS:
        assert seen[name] == ROWS[0::2] + ROWS[1::2]
        records = await aiodata.read_tfrecord(tmp_path / f"theirs{name}").to_list()
        parsed = aiodata.parse_example(records, features)
        for column in features:
            assert np.asarray(parsed[column]).tolist() == [row[column] for row in seen[name]]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
async def test_the_webdataset_package(tmp_path, suffix):
    import webdataset

    samples = [
        {
            "__key__": f"é/{'k' * 60 * i}{i}",
            "cls": i,
            "json": {"a": [i]},
            "npy": np.arange(i),
            "txt": "é",
        }
        for i in range(4)
    ]
    (ours,) = await aiodata.write_webdataset(
        Dataset.from_sequence(samples), tmp_path / "ours", suffix=suffix
    )
    with open(ours, "rb") as stream:
        files = webdataset.tariterators.tar_file_expander([{"url": ours, "stream": stream}])
        raw = list(webdataset.tariterators.group_by_keys(files))
    for sample, read in zip(samples, map(webdataset.Decoder([]), raw), strict=True):
        np.testing.assert_equal({name: read[name] for name in sample}, sample)

    theirs = str(tmp_path / f"theirs{suffix}")
    with webdataset.TarWriter(theirs) as writer:
        for sample in samples:
            writer.write(sample)
    read_by_us = await aiodata.read_webdataset(theirs).to_list()
    np.testing.assert_equal(list(map(webdataset.Decoder([]), read_by_us)), samples)
