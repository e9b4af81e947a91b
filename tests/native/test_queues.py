"""The submitting thread and the copying threads, on a device that a test controls."""

import errno
import os

import numpy as np
import pytest
from support.records import launch_record

from trio_gpu._backends import records
from trio_gpu._backends.records import DOWNLOAD, GRAPH, LAUNCH, UPLOAD, command
from trio_gpu._native.copies import stop_unless_begun
from trio_gpu._native.views import host_view

from .fakes import Failure, carry_out, host_copy, until

RING, WELL = 4096, (True, 0, 0)
#: The bytes of a copy, and of its staging.
SIZES = [(1, 1), (300_001, 300_001), (3 << 20, 3 << 20), (RING + 1, RING), (10 * RING, RING)]


def noise(nbytes):
    return np.random.default_rng(nbytes).integers(1, 256, nbytes, np.uint8)


def launch(function):
    return launch_record(LAUNCH, function, records.LaunchConfig((1, 1, 1), (1, 1, 1), 0), b"")


def launched(device):
    return [record.function for _, record in device.log if record.kind == LAUNCH]


def stalled_ring(device, stream, *following, guards_launch=False):
    """An upload that has filled its staging, and waits for the device."""
    device.stall()
    copy = host_copy(stream, True, host_view(noise(4 * RING)), np.zeros(4 * RING, np.uint8), RING)
    copy.start()
    receipt = stream.submit(b"".join([copy.record(guards_launch), *following]), False)
    until(lambda: device.kinds().count(UPLOAD) == 16)
    return copy, receipt


@pytest.mark.parametrize(("nbytes", "staging_bytes"), SIZES)
def test_memory_goes_up_and_comes_down_in_as_many_operations_as_were_counted(
    device, nbytes, staging_bytes
):
    stream, source = device.stream(), noise(nbytes)
    memory, target = np.zeros_like(source), np.zeros_like(source)
    for is_upload, host in ((True, source), (False, target)):
        device.reset()
        device.stall()
        copy = host_copy(stream, is_upload, host_view(host), memory, staging_bytes)
        copy.start()
        stream.submit(copy.record(False), False)
        until(lambda: device.log)
        stream.flush()
        assert len(device.log) <= copy.operations
        device.resume()
        until(lambda copy=copy: copy.done and stream.idle())
        assert copy.finish() == WELL
    assert np.array_equal(memory, source) and np.array_equal(target, source)


@pytest.mark.parametrize(("nbytes", "staging_bytes"), SIZES)
def test_a_file_is_written_and_read_from_its_position(device, tmp_path, nbytes, staging_bytes):
    stream, source, found = device.stream(), noise(nbytes), np.zeros(nbytes, np.uint8)
    with (tmp_path / "file").open("w+b") as file:
        place = file.fileno(), 5, nbytes
        assert carry_out(stream, host_copy(stream, False, place, source, staging_bytes)) == WELL
        assert carry_out(stream, host_copy(stream, True, place, found, staging_bytes)) == WELL
        assert file.read() == bytes(5) + source.tobytes()
    assert np.array_equal(found, source)


@pytest.mark.parametrize(("is_upload", "error"), [(True, -1), (False, errno.EBADF)])
def test_a_files_error_ends_its_copy_and_the_stream_goes_on(device, tmp_path, is_upload, error):
    stream = device.stream()
    (tmp_path / "file").write_bytes(bytes(2 * RING))
    with (tmp_path / "file").open("rb") as file:
        copy = host_copy(stream, is_upload, (file.fileno(), 0, 4 * RING), noise(4 * RING), RING)
        assert carry_out(stream, copy) == (False, 0, error)
    stream.submit(launch(1), False)
    assert launched(device) == [1]


def test_a_ring_holds_up_its_own_queue_and_no_other(device):
    stream, other = device.stream(), device.stream(2)
    copy, _ = stalled_ring(device, stream)
    stream.submit(launch(1), False)
    other.post(launch(2))
    assert other.flush() and not stream.flush()
    assert launched(device) == [2] and not copy.done
    device.resume()
    until(stream.idle)
    assert device.kinds()[-1] == LAUNCH and copy.finish() == WELL


def test_a_copy_that_is_dropped_before_its_turn_is_left_out(device):
    stream, source = device.stream(), noise(RING)
    first, _ = stalled_ring(device, stream)
    dropped = host_copy(stream, False, host_view(source), np.zeros(RING, np.uint8), RING)
    stream.submit(dropped.record(False), False)
    del dropped
    device.resume()
    until(stream.idle)
    assert first.done and DOWNLOAD not in device.kinds()


def test_a_flush_need_not_wait_for_an_upload_of_its_own_or_of_its_leader(device):
    leader, follower, source = device.stream(), device.stream(2), noise(RING)
    copy = host_copy(leader, True, host_view(source), np.zeros(RING, np.uint8), RING)
    receipt = leader.submit(copy.record(False), False)
    follower.submit(leader.wait_until_submitted(receipt) + launch(2), False)
    assert not leader.flush(False) and not follower.flush(False)
    copy.start()
    assert follower.flush() and launched(device) == [2]


@pytest.mark.parametrize("guards_launch", [False, True])
def test_a_stopped_upload_leaves_out_just_the_launch_that_it_guards(device, guards_launch):
    stream = device.stream()
    following = command(GRAPH, 1), launch(1), launch(2)
    copy, _ = stalled_ring(device, stream, *following, guards_launch=guards_launch)
    copy.stop()
    until(lambda: copy.done and stream.flush())
    assert launched(device) == [1, 2][guards_launch:] and GRAPH in device.kinds()
    assert copy.finish() == (False, 0, 0)
    device.resume()


def test_a_ring_that_is_stopped_with_its_last_piece_in_hand_does_not_pass_for_whole(device):
    """Strided pieces are slow to copy, so that the stop often finds the last one in hand."""
    stream, source = device.stream(), noise(1088 << 14).reshape(2048, -1).T[::8]
    for _ in range(30):
        memory, sent = np.zeros(source.size, np.uint8), len(device.log)
        copy = host_copy(stream, True, host_view(source), memory, 2 << 20)
        device.stall()
        copy.start()
        stream.submit(copy.record(False), False)
        until(lambda sent=sent: device.kinds()[sent:].count(UPLOAD) == 16)
        device.resume()
        until(lambda copy=copy: copy.is_moving or copy.done)
        copy.stop()
        until(lambda copy=copy: copy.done and stream.idle())
        assert not copy.finish()[0] or np.array_equal(memory, source.ravel())


def test_an_upload_that_is_wholly_in_its_staging_goes_on_when_stopped(device):
    stream, source, memory = device.stream(), noise(RING), np.zeros(RING, np.uint8)
    copy = host_copy(stream, True, host_view(source), memory, RING)
    copy.start()
    until(lambda: copy.done)
    copy.stop()
    stream.submit(copy.record(True) + launch(1), False)
    until(stream.idle)
    assert launched(device) == [1] and np.array_equal(memory, source)


def test_downloads_are_stopped_together_or_not_at_all(device):
    stream, memory = device.stream(), noise(RING)
    targets = np.zeros((4, RING), np.uint8)
    begun, spared, *stopped = (
        host_copy(stream, False, host_view(t), memory, RING) for t in targets
    )
    carry_out(stream, begun)
    assert not stop_unless_begun([spared, begun]) and stop_unless_begun(stopped)
    assert [carry_out(stream, copy)[0] for copy in (spared, *stopped)] == [True, False, False]
    assert targets.any(axis=1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("failing", [DOWNLOAD, records.RECORD_EVENT, "query"])
@pytest.mark.parametrize("nbytes", [RING, 4 * RING])
def test_a_download_that_the_device_fails_writes_nothing(device, failing, nbytes):
    stream, target = device.stream(), np.zeros(nbytes, np.uint8)
    device.errors[failing] = 700
    copy = host_copy(stream, False, host_view(target), noise(nbytes), RING)
    assert carry_out(stream, copy) == (False, 700, 0) and not target.any()
    with pytest.raises(Failure):
        stream.query(0, 0)


def test_a_copy_that_is_done_says_so_once(device):
    stream, eventfd = device.stream(), os.eventfd(0, os.EFD_NONBLOCK)
    copy = host_copy(stream, True, host_view(noise(3 * RING)), noise(3 * RING), RING)
    copy.notify(eventfd)
    carry_out(stream, copy)
    copy.stop()
    assert os.eventfd_read(eventfd) == 1
    os.close(eventfd)


@pytest.mark.parametrize("leader_fails", [False, True])
def test_a_follower_waits_until_its_leaders_records_are_in_the_driver(device, leader_fails):
    leader, follower = device.stream(), device.stream(2)
    copy, receipt = stalled_ring(device, leader, command(GRAPH, 1))
    last = follower.submit(leader.wait_until_submitted(receipt) + launch(2), False)
    assert not follower.query(0, last) and not launched(device)
    if leader_fails:
        device.errors[GRAPH] = 1
    device.resume()
    until(follower.idle)
    assert follower.has_lost_records == leader_fails and copy.done
    if not leader_fails:
        assert [record.kind for _, record in device.log[-2:]] == [GRAPH, LAUNCH]
        assert leader.wait_until_submitted(receipt) == b""


def test_only_an_error_that_its_caller_sees_is_a_refusal(device):
    stream = device.stream()
    device.errors[GRAPH] = 1
    with pytest.raises(Failure, match="1, True"):
        stream.submit(command(GRAPH, 1), False)
    stream.post(command(GRAPH, 1))
    stream.flush()
    with pytest.raises(Failure, match="1, False"):
        stream.submit(launch(1), False)
    assert not launched(device)
