import pytest

from aiodata import Dataset

DS = Dataset.range(4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: DS.batch(0), ValueError, "batch_size must be at least 1, got 0"),
        (lambda: DS.batch(2.0), TypeError, "batch_size must be an integer, got 2.0"),
        (lambda: DS.batch(2, timeout=-1), ValueError, "timeout must be .* at least 0, got -1"),
        (lambda: DS.map(3), TypeError, "map_func must be callable, got 3"),
        (lambda: DS.map(abs, 0), ValueError, "num_parallel_calls must be at least 1, or AUTOTUNE"),
        (lambda: DS.map(abs, True), TypeError, "num_parallel_calls must be an integer, got True"),
        (lambda: DS.map(abs, executor="threads"), ValueError, "executor must be .* got 'threads'"),
        (lambda: DS.map(abs, window=0), ValueError, "window must be at least 1, got 0"),
        (lambda: DS.map(abs, retries=-1), ValueError, "retries must be at least 0, got -1"),
        (lambda: DS.map(abs, name=3), TypeError, "name must be a string, got 3"),
        (lambda: DS.interleave(range, 2, 1, 3), ValueError, r"at most cycle_length \(2\), got 3"),
        (lambda: DS.shard(2, 2), ValueError, r"index must be below num_shards \(2\), got 2"),
        (lambda: DS.shuffle(4, seed="x"), TypeError, "seed must be an integer, got 'x'"),
        (lambda: DS.concatenate([1]), TypeError, r"dataset must be .*, got \[1\]"),
        (lambda: DS.ignore_errors("x"), TypeError, "types must be subclasses of Exception"),
        (lambda: DS.open(ack="later"), ValueError, "ack must be .*, got 'later'"),
        (lambda: Dataset.range(1, 5, 0), ValueError, "step must not be 0"),
        (lambda: Dataset.range(1.5), TypeError, "must be an integer, got 1.5"),
        (Dataset.zip, ValueError, "at least one dataset"),
        (lambda: Dataset.from_iterable(len), TypeError, "for a function, use from_generator"),
        (lambda: Dataset.from_generator(iter([])), TypeError, "use from_iterable"),
        (lambda: Dataset.from_sequence(iter([])), TypeError, "must have __len__ and __getitem__"),
        (lambda: Dataset([1, 2]), TypeError, "such as Dataset.from_iterable"),
    ],
)
def test_a_bad_argument_is_named_with_the_rule_and_the_value(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
