import pytest

from aiodata.codec.envelope import seal, unseal

SEALED = seal(b"note", 2, b"hello")
STORED = bytes.fromhex(
    "8961696f64617461046e6f746502000000050000000000000086a610367b43713968656c6c6f"
)


def test_the_stored_sample_still_reads_and_is_still_written():
    assert unseal(b"note", 3, STORED) == (2, b"hello")
    assert SEALED == STORED


def test_every_cut_is_called_a_cut():
    for length in range(len(SEALED)):
        with pytest.raises(ValueError, match="cut short"):
            unseal(b"note", 2, SEALED[:length])


def test_every_changed_byte_is_noticed():
    signature = SEALED.index(b"note") + 4
    for position in range(len(SEALED)):
        changed = bytearray(SEALED)
        changed[position] ^= 0x10
        cause = "not this kind of data" if position < signature else "damaged"
        with pytest.raises(ValueError, match=cause):
            unseal(b"note", 2, bytes(changed))


@pytest.mark.parametrize(
    ("kind", "newest", "data", "cause"),
    [
        (b"note", 1, SEALED, "newer version"),
        (b"not", 2, SEALED, "not this kind of data"),
        (b"note", 2, SEALED + b"\n", "damaged"),
    ],
)
def test_other_data_is_refused(kind, newest, data, cause):
    with pytest.raises(ValueError, match=cause):
        unseal(kind, newest, data)
