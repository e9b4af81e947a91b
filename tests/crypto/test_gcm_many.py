import random

import numpy as np
import pytest

import trio_gpu
from trio_gpu.crypto import AESGCM, InvalidTag, _gcm_pieces, _nonces, _pieces

from .ciphers import HOMES, KEY, LENGTHS, flip, seal
from .hashing import contents, housed, noise

CIPHER = AESGCM(KEY)


def counting(count):
    return [n.to_bytes(12) for n in range(count)]


def rows(count, width, seed=0):
    return np.frombuffer(noise(count * width, seed), np.uint8).reshape(count, width)


def seal_each(nonces, messages, associated=None):
    extras = [None] * len(messages) if associated is None else associated
    return [
        seal(bytes(message), None if extra is None else bytes(extra), bytes(nonce))
        for nonce, message, extra in zip(nonces, messages, extras, strict=True)
    ]


@pytest.mark.parametrize("piece", [16 << 10, 16 << 20])
@pytest.mark.parametrize("thread_each", [False, True])
async def test_any_mix_of_sizes(gpu, monkeypatch, piece, thread_each):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", piece)
    if thread_each:
        monkeypatch.setattr(_gcm_pieces, "MANY_STRINGS", 1)
        monkeypatch.setattr(_gcm_pieces, "SHORT_STRING", 1 << 20)
    chance = random.Random(1)
    lengths = [*LENGTHS, 0, 0, *chance.choices(range(100), k=30)]
    chance.shuffle(lengths)
    messages = [noise(length, n) for n, length in enumerate(lengths)]
    nonces = [noise(chance.choice([8, 12, 12, 16, 128]), n) for n in range(len(lengths))]
    associated = [chance.choice([None, b"", noise(5), noise(5000), noise(20_001)]) for _ in lengths]
    sealed = await CIPHER.encrypt_many(gpu, nonces, messages, associated)
    assert sealed == seal_each(nonces, messages, associated)
    assert await CIPHER.decrypt_many(gpu, nonces, sealed, associated) == messages


@pytest.mark.parametrize("width", [0, 1, 16, 100, 4096, 9001])
@pytest.mark.parametrize("on_device", [False, True])
async def test_rows(gpu, width, on_device):
    given = [rows(11, 12, 1), rows(11, width), rows(11, 7, 2)]
    expected, plain = b"".join(seal_each(*given)), given[1].tobytes()
    nonces, messages, associated = [await gpu.to_device(a) if on_device else a for a in given]
    sealed = await CIPHER.encrypt_many(gpu, nonces, messages, associated)
    opened = await CIPHER.decrypt_many(gpu, nonces, sealed, associated)
    assert type(sealed) is type(opened) is (trio_gpu.DeviceArray if on_device else np.ndarray)
    assert (sealed.shape, opened.shape) == ((11, width + 16), (11, width))
    assert await contents(gpu, sealed) == expected
    assert await contents(gpu, opened) == plain


async def test_more_short_rows_than_threads(gpu):
    count = 80_000 if gpu.device.kind == "cuda" else _gcm_pieces.MANY_STRINGS
    given = counting(count), rows(count, 99), rows(count, 5, 1)
    sealed = await CIPHER.encrypt_many(gpu, *given)
    assert sealed.tobytes() == b"".join(seal_each(*given))
    sealed[-1, 98] ^= 1
    with pytest.raises(InvalidTag) as caught:
        await CIPHER.decrypt_many(gpu, given[0], sealed, given[2])
    assert caught.value.indices == (count - 1,)


async def test_more_rows_than_warps(gpu, monkeypatch):
    monkeypatch.setattr(_gcm_pieces, "SHORT_STRING", 0)
    count = 20_000 if gpu.device.kind == "cuda" else 300
    messages = rows(count, 200).view(np.float32)[:, ::2]
    sealed = await CIPHER.encrypt_many(gpu, counting(count), messages)
    assert sealed.tobytes() == b"".join(seal_each(counting(count), messages))


async def test_a_sequence_on_the_device(gpu):
    messages = [noise(length) for length in (5, 0, 700)]
    given = [await gpu.to_device(message) for message in messages]
    sealed = await CIPHER.encrypt_many(gpu, counting(3), given)
    assert [await contents(gpu, each) for each in sealed] == seal_each(counting(3), messages)
    opened = await CIPHER.decrypt_many(gpu, counting(3), sealed)
    assert [await contents(gpu, each) for each in opened] == messages


async def test_a_long_message_in_a_list_comes_back_as_bytes(gpu):
    messages = [b"short", noise((1 << 20) + 1)]
    sealed = await CIPHER.encrypt_many(gpu, counting(2), messages)
    assert [type(each) for each in sealed] == [bytes, bytes]
    assert sealed == seal_each(counting(2), messages)


async def test_empty_batches(gpu):
    assert await CIPHER.encrypt_many(gpu, [], []) == []
    assert await CIPHER.decrypt_many(gpu, [], [], []) == []
    assert (await CIPHER.encrypt_many(gpu, rows(0, 12), rows(0, 40))).shape == (0, 56)
    assert (await CIPHER.decrypt_many(gpu, rows(0, 12), rows(0, 40))).shape == (0, 24)


async def test_the_number_of_launches_is_fixed(gpu):
    launches = []
    for count in 2, 100:
        before = gpu.statistics().launches
        await CIPHER.encrypt_many(gpu, counting(count), [noise(7 * n) for n in range(count)])
        launches.append(gpu.statistics().launches - before)
    assert launches[0] == launches[1] > 0


async def test_a_batch_larger_than_the_memory_limit(gpu_device):
    messages = [noise(length, length) for length in (*range(3000, 3060), 150_000, 1, 150_001)]
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=256 << 10) as gpu:
        sealed = await CIPHER.encrypt_many(gpu, counting(63), messages)
        assert sealed == seal_each(counting(63), messages)
        assert await CIPHER.decrypt_many(gpu, counting(63), sealed) == messages


@pytest.mark.parametrize("piece", [1024, 1 << 20])
async def test_all_that_fail_are_named(gpu, monkeypatch, piece):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", piece)
    sealed = seal_each(counting(9), [noise(200 * n) for n in range(9)])
    sealed[1], sealed[3], sealed[4], sealed[8] = flip(sealed[1], 0), b"", b"short", sealed[7]
    with pytest.raises(InvalidTag) as caught:
        await CIPHER.decrypt_many(gpu, counting(9), sealed)
    assert caught.value.indices == (1, 3, 4, 8)

    with pytest.raises(InvalidTag) as caught:
        await CIPHER.decrypt_many(gpu, counting(3), rows(3, 15))
    assert caught.value.indices == (0, 1, 2)


async def test_a_repeated_nonce_is_refused_only_for_encryption(gpu, monkeypatch):
    monkeypatch.setattr(_nonces, "_NONCES_AT_ONCE", 16)
    nonces = rows(50, 13).copy()
    nonces[41] = nonces[7]
    ragged = [bytes(8), *map(bytes, nonces[1:])]
    for given in nonces, list(nonces), ragged, await gpu.to_device(nonces):
        with pytest.raises(ValueError, match=r"nonces\[41\] repeats nonces\[7\]"):
            await CIPHER.encrypt_many(gpu, given, [b""] * 50)
    sealed = seal_each(counting(1), [b"twice"]) * 2
    assert await CIPHER.decrypt_many(gpu, counting(1) * 2, sealed) == [b"twice"] * 2


@pytest.mark.parametrize("width", [8, 12, 33])
@pytest.mark.parametrize("colliding", [False, True])
async def test_many_nonces_are_checked_on_the_device(gpu, monkeypatch, width, colliding):
    monkeypatch.setattr(_nonces, "_ON_THE_DEVICE", range(2, 1000))
    if colliding:
        monkeypatch.setattr(_nonces.secrets, "randbits", lambda bits: 0)
    # Each differs from the first in one bit.
    nonces = np.packbits(np.eye(8 * width + 1, 8 * width, -1, bool), axis=1)
    messages = rows(len(nonces), 3)
    with monkeypatch.context() as patch:
        patch.delattr(_nonces, "_refuse_repeats")  # the host has nothing to look for
        sealed = await CIPHER.encrypt_many(gpu, nonces, messages)
    assert sealed.tobytes() == b"".join(seal_each(nonces, messages))
    nonces[-1] = nonces[7]
    for given in nonces, list(nonces), await gpu.to_device(nonces):
        with pytest.raises(ValueError, match=rf"nonces\[{8 * width}\] repeats nonces\[7\]"):
            await CIPHER.encrypt_many(gpu, given, messages)


async def test_nonces_that_only_share_a_fingerprint_are_distinct(gpu, monkeypatch):
    monkeypatch.setattr(_nonces, "_MIXER", np.uint64(0))
    assert await CIPHER.encrypt_many(gpu, counting(3), [b""] * 3) == seal_each(
        counting(3), [b""] * 3
    )


async def test_bad_input_queues_nothing(gpu):
    before = gpu.statistics().launches
    for error, message, changes in [
        (ValueError, "2 messages, but 3 nonces", {"nonces": counting(3)}),
        (ValueError, "but 1 associated_data", {"associated_data": [b""]}),
        (ValueError, "associated_data is 1-D", {"associated_data": b"ab"}),
        (ValueError, "nonces is 1-D", {"nonces": bytes(24)}),
        (ValueError, "messages is 1-D", {"messages": b"ab"}),
        (ValueError, r"nonces\[1\] is 7 bytes", {"nonces": [bytes(12), bytes(7)]}),
        (ValueError, r"nonces\[0\] is 129 bytes", {"nonces": [bytes(129), bytes(12)]}),
        (ValueError, "each nonce is 4 bytes", {"nonces": rows(2, 4)}),
        (ValueError, "at most", {"messages": np.broadcast_to(np.uint8(0), (2, 2**36))}),
        (TypeError, r"messages\[1\] is a str", {"messages": [b"a", "b"]}),
    ]:
        for call in CIPHER.encrypt_many, CIPHER.decrypt_many:
            with pytest.raises(error, match=message):
                await call(gpu, **{"nonces": counting(2), "messages": [bytes(20)] * 2, **changes})
    assert gpu.statistics().launches == before


async def as_batch(gpu, form, messages):
    """Of messages that have one length."""
    if form == "list":
        return messages
    if form == "device list":
        return [await gpu.to_device(message) for message in messages]
    if form == "column":
        arrow = pytest.importorskip("pyarrow")
        return arrow.chunked_array([arrow.array([b"skipped", *messages[:2]])[1:], messages[2:]])
    array = np.frombuffer(b"".join(messages), np.uint8).reshape(len(messages), -1)
    return array if form == "rows" else await gpu.to_device(array)


FORMS = ["list", "device list", "column", "rows", "device rows"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("piece", [256, 1024, 1 << 20])
async def test_out_gets_the_results_and_zeros_for_those_that_fail(
    gpu, monkeypatch, form, home, piece
):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", piece)
    plain = [noise(301, n) for n in range(6)]
    sealed, out = seal_each(counting(6), plain), await housed(gpu, home, b"\xff" * 2000)
    given = await as_batch(gpu, form, plain)
    result = await CIPHER.encrypt_many(gpu, counting(6), given, out=out)
    assert await contents(gpu, result) == b"".join(sealed)
    assert await contents(gpu, out) == b"".join(sealed).ljust(2000, b"\xff")

    sealed[1], sealed[5] = flip(sealed[1], 0), flip(sealed[5], 8 * 301)
    plain[1] = plain[5] = bytes(301)
    out = await housed(gpu, home, b"\xff" * 2000)
    with pytest.raises(InvalidTag) as caught:
        await CIPHER.decrypt_many(gpu, counting(6), await as_batch(gpu, form, sealed), out=out)
    assert caught.value.indices == (1, 5)
    assert await contents(gpu, out) == b"".join(plain).ljust(2000, b"\xff")


@pytest.mark.parametrize("form", FORMS[:3])
async def test_a_message_shorter_than_a_tag_takes_no_room_in_out(gpu, form):
    sealed, out = seal_each(counting(4), [b"one", b"two", b"", b"four"]), bytearray(7)
    sealed[1] = sealed[1][:15]
    with pytest.raises(InvalidTag) as caught:
        await CIPHER.decrypt_many(gpu, counting(4), await as_batch(gpu, form, sealed), out=out)
    assert (caught.value.indices, out) == ((1,), b"onefour")


async def test_columns_of_nonces_messages_and_associated_data(gpu):
    arrow = pytest.importorskip("pyarrow")
    nonces, texts, headers = counting(3), ["ant", "", "b\u00e9e"], [b"a", b"", b"ccc"]
    plain = [text.encode() for text in texts]
    columns = arrow.array(nonces, arrow.binary(12)), arrow.array(texts), arrow.array(headers)
    sealed = await CIPHER.encrypt_many(gpu, *columns)
    assert sealed == seal_each(nonces, plain, headers)
    large = arrow.array(sealed, arrow.large_binary())
    assert await CIPHER.decrypt_many(gpu, nonces, large, headers) == plain
    assert await CIPHER.encrypt_many(gpu, [], arrow.array([], arrow.binary())) == []
    with pytest.raises((TypeError, ValueError), match="null"):
        await CIPHER.encrypt_many(gpu, nonces, arrow.array([b"a", None, b"c"]))


@pytest.mark.parametrize("form", FORMS)
async def test_an_out_that_is_too_small_is_refused_before_anything_is_queued(gpu, form):
    given = await as_batch(gpu, form, [bytes(20)] * 6)
    await gpu.synchronize()
    before = gpu.statistics()
    for call, size in (CIPHER.encrypt_many, 6 * 36), (CIPHER.decrypt_many, 6 * 4):
        with pytest.raises(ValueError, match=f"the result needs {size}"):
            await call(gpu, counting(6), given, out=bytearray(size - 1))
    assert gpu.statistics() == before


async def test_an_out_that_overlaps_the_batch_is_refused(gpu):
    room = await gpu.zeros(200, np.uint8)
    with pytest.raises(ValueError, match="overlaps"):
        await CIPHER.encrypt_many(gpu, counting(2), room[:40].reshape(2, 20), out=room)


async def test_rows_of_out_must_be_as_wide_as_the_results(gpu):
    given = rows(2, 10)
    with pytest.raises(ValueError, match="rows of 32 bytes, but a result has 26"):
        await CIPHER.encrypt_many(gpu, counting(2), given, out=np.zeros((2, 32), np.uint8))
    out = await CIPHER.encrypt_many(gpu, counting(2), given, out=np.zeros((3, 13), np.uint16))
    assert out.tobytes() == b"".join(seal_each(counting(2), given))


async def test_a_column_of_text_is_no_column_of_nonces(gpu):
    column = pytest.importorskip("pyarrow").array([nonce.hex() for nonce in counting(2)])
    for nonces in column, column.dictionary_encode():
        with pytest.raises(TypeError, match="nonces is a column of text"):
            await CIPHER.encrypt_many(gpu, nonces, [b"a", b"b"])
