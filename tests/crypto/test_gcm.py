import pickle
import random
import traceback

import numpy as np
import pytest

import trio_gpu
from trio_gpu.crypto import AESGCM, InvalidTag

from .ciphers import COUNTER, HOMES, KEY, LENGTHS, NONCE, encrypt_block, flip, nonce_for, seal
from .hashing import contents, housed, misaligned, noise
from .vectors import folder, needs

CIPHER = AESGCM(KEY)


def cavp_cases(name):
    for paragraph in (folder("cavp-aes-gcm") / name).read_text().split("\n\n"):
        if paragraph.lstrip().startswith("Count"):
            lines = (line.partition("=") for line in paragraph.strip().splitlines()[1:])
            yield {field.strip(): bytes.fromhex(value) for field, _, value in lines}


@pytest.mark.parametrize("bits", [128, 192, 256])
@needs("cavp-aes-gcm")
async def test_nist_vectors(gpu, either_launch, bits):
    accepted = rejected = 0
    for case in *cavp_cases(f"gcmEncryptExtIV{bits}.rsp"), *cavp_cases(f"gcmDecrypt{bits}.rsp"):
        if len(case["IV"]) < 8 or len(case["Tag"]) < 16:
            continue
        cipher, nonce, sealed = AESGCM(case["Key"]), case["IV"], case["CT"] + case["Tag"]
        if "FAIL" in case:
            with pytest.raises(InvalidTag):
                await cipher.decrypt(gpu, nonce, sealed, case["AAD"])
            rejected += 1
        else:
            assert await cipher.encrypt(gpu, nonce, case["PT"], case["AAD"]) == sealed
            assert await cipher.decrypt(gpu, nonce, sealed, case["AAD"]) == case["PT"]
            accepted += 1
    assert accepted > 30 and rejected > 5


async def test_lengths(gpu, either_launch):
    choose = random.Random(0).choice
    # A 12-byte nonce starts the data at counter 2, so the last byte wraps 32 bytes early.
    for length in *LENGTHS, 4063, 4064, 4065:
        key, data = noise(choose([16, 24, 32]), length), noise(length)
        associated = choose([None, b"", noise(choose(LENGTHS))])
        sealed = await AESGCM(key).encrypt(gpu, NONCE, data, associated)
        assert type(sealed) is bytes
        assert sealed == seal(data, associated, key=key), length
        assert await AESGCM(key).decrypt(gpu, NONCE, sealed, associated) == data


async def test_more_blocks_than_warps(gpu):
    data = noise((40 << 20 if gpu.device.kind == "cuda" else 2 << 20) + 5)
    sealed = seal(data, b"header")
    for source in data, await gpu.to_device(data):
        result = await CIPHER.encrypt(gpu, NONCE, source, b"header")
        opened = await CIPHER.decrypt(gpu, NONCE, result, b"header")
        if source is not data:
            assert isinstance(opened, trio_gpu.DeviceArray)
            result, opened = await contents(gpu, result), await contents(gpu, opened)
        assert result == sealed
        assert opened == data


@pytest.mark.cuda
async def test_past_4_gib(gpu):
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    zeros, scrap = bytes(1 << 20), bytearray(2 << 20)
    reference = Cipher(algorithms.AES(KEY), modes.GCM(NONCE)).encryptor()
    for _ in range(4096):
        reference.update_into(zeros, scrap)
    end = reference.update(bytes(37)) + reference.finalize() + reference.tag

    data = await gpu.zeros(2**32 + 37 + 16, np.uint8)
    await CIPHER.encrypt(gpu, NONCE, data[:-16], out=data)
    assert await contents(gpu, data[2**32 :]) == end
    await CIPHER.decrypt(gpu, NONCE, data, out=data)
    assert await contents(gpu, data[2**32 - 100 : -16]) == bytes(137)


async def test_nonce_lengths(gpu, either_launch):
    for length in 8, 11, 13, 15, 16, 17, 32, 127, 128:
        nonce = noise(length)
        assert await CIPHER.encrypt(gpu, nonce, b"data") == seal(b"data", nonce=nonce)


@pytest.mark.parametrize("blocks_left", [0, 1, 64, 300])
async def test_the_counter_wraps_in_its_last_32_bits(gpu, pieces, blocks_left):
    nonce = nonce_for(COUNTER[:12] + (2**32 - 1 - blocks_left).to_bytes(4))
    sealed = await CIPHER.encrypt(gpu, nonce, bytes(5000))
    assert sealed[16 * blocks_left :][:16] == encrypt_block(COUNTER[:12] + bytes(4))
    assert sealed == seal(bytes(5000), nonce=nonce)
    assert await CIPHER.decrypt(gpu, nonce, sealed) == bytes(5000)


async def test_every_alignment_and_no_byte_outside_out(gpu, either_launch):
    data, associated = noise(9045), noise(600, 1)
    sealed = seal(data, associated)
    for shift in range(16):
        nonce, extra = NONCE, associated
        if either_launch == "own":  # on the device, these would keep a call from sharing
            nonce, extra = await misaligned(gpu, nonce, shift), await misaligned(gpu, extra, shift)
        for call, given, wanted in (CIPHER.encrypt, data, sealed), (CIPHER.decrypt, sealed, data):
            room, source = await gpu.zeros(9100, np.uint8), await misaligned(gpu, given, shift)
            await call(gpu, nonce, source, extra, out=room[15 - shift :])
            assert await contents(gpu, room) == (bytes(15 - shift) + wanted).ljust(9100, b"\0")


@pytest.mark.parametrize("home", HOMES)
async def test_homes(gpu, pieces, home):
    data, associated = noise(3001), noise(1500, 1)
    sealed, extra = seal(data, associated), await housed(gpu, home, associated)
    for call, given, wanted in (CIPHER.encrypt, data, sealed), (CIPHER.decrypt, sealed, data):
        source = await housed(gpu, home, given)
        for out_home in HOMES:
            out = await housed(gpu, out_home, bytes(len(wanted) + 4))
            assert await contents(gpu, await call(gpu, NONCE, source, extra, out=out)) == wanted
            assert await contents(gpu, out) == wanted + bytes(4)
        assert await contents(gpu, source) == given


@pytest.mark.parametrize("home", HOMES)
async def test_in_place(gpu, pieces, home):
    data = noise(3001)
    buffer = await housed(gpu, home, data + bytes(16))
    front = memoryview(buffer)[:-16] if home == "ordinary" else buffer[:-16]
    await CIPHER.encrypt(gpu, NONCE, front, out=buffer)
    assert await contents(gpu, buffer) == seal(data)
    await CIPHER.decrypt(gpu, NONCE, buffer, out=buffer)
    assert (await contents(gpu, buffer))[:-16] == data


async def test_long_associated_data_with_no_plaintext(gpu, pieces):
    associated = noise(5003)
    tag = await CIPHER.encrypt(gpu, NONCE, b"", associated)
    assert tag == seal(b"", associated)
    assert await CIPHER.decrypt(gpu, NONCE, tag, associated) == b""


async def test_a_mapped_file_larger_than_the_memory_limit(gpu_device, tmp_path):
    raw = noise(300_001)
    (tmp_path / "file").write_bytes(raw)
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=256 << 10) as gpu:
        sealed = await CIPHER.encrypt(gpu, NONCE, np.memmap(tmp_path / "file", mode="r"))
        assert sealed == seal(raw)
        assert await CIPHER.decrypt(gpu, NONCE, sealed) == raw
        await gpu.synchronize()
        assert gpu.statistics().device_bytes == 0


async def test_any_flipped_bit_is_caught(gpu, pieces):
    associated = noise(40)
    sealed = seal(noise(2100), associated)
    tag_bits = range(8 * 2100, 8 * 2116, 31)
    for nonce, data, extra in [
        (flip(NONCE, 95), sealed, associated),
        (NONCE, sealed, flip(associated, 319)),
        (NONCE, sealed, associated + b"\0"),
        (NONCE, sealed, None),
        *((NONCE, flip(sealed, bit), associated) for bit in (0, 8 * 1024, 8 * 2100 - 1, *tag_bits)),
    ]:
        with pytest.raises(InvalidTag) as caught:
            await CIPHER.decrypt(gpu, nonce, data, extra)
        assert caught.value.indices == (0,)


async def test_a_ciphertext_shorter_than_a_tag(gpu):
    for length in 0, 15:
        with pytest.raises(InvalidTag):
            await CIPHER.decrypt(gpu, NONCE, bytes(length))


def test_invalid_tag_survives_pickling_and_stays_short():
    error = pickle.loads(pickle.dumps(InvalidTag(tuple(range(1000)))))
    assert error.indices == tuple(range(1000))
    assert "6, 7 and 992 more" in str(error)


def test_keys():
    with pytest.raises(ValueError, match="16, 24 or 32") as caught:
        AESGCM(b"secret")
    assert "secret" not in str(caught.value)
    with pytest.raises(TypeError):
        AESGCM(128)
    cipher = AESGCM(b"secret, 16 bytes")
    assert "secret" not in repr(cipher) + repr(vars(cipher))


async def test_a_report_of_a_forgery_with_all_its_locals_shows_no_key(gpu, pieces):
    """Error trackers make such reports."""
    with pytest.raises(InvalidTag) as caught:
        await CIPHER.decrypt(gpu, NONCE, flip(seal(noise(1500)), 0))
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    shown = "".join(report.format())
    assert repr(NONCE) in shown
    assert repr(KEY) not in shown


async def test_bad_input_queues_nothing(gpu):
    host = np.zeros(100, np.uint8)
    before = gpu.statistics().launches
    for error, message, changes in [
        (ValueError, "8 to 128", {"nonce": bytes(7)}),
        (ValueError, "8 to 128", {"nonce": bytes(129)}),
        (TypeError, "nonce is a str", {"nonce": "twelve bytes"}),
        (TypeError, "data is a str", {"data": "text"}),
        (TypeError, "associated_data is a str", {"associated_data": "text"}),
        (ValueError, "at most", {"data": np.broadcast_to(np.uint8(0), 2**36)}),
        (ValueError, "out holds 15", {"out": host[:15]}),
        (ValueError, "read-only", {"out": bytes(100)}),
        (ValueError, "overlaps", {"data": host[:32], "out": host[16:]}),
    ]:
        for call in CIPHER.encrypt, CIPHER.decrypt:
            with pytest.raises(error, match=message):
                await call(gpu, **{"nonce": NONCE, "data": bytes(32), **changes})
    with pytest.raises(ValueError, match="needs 48"):
        await CIPHER.encrypt(gpu, NONCE, bytes(32), out=host[:47])
    assert gpu.statistics().launches == before
