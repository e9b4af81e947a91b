"""Command buffers and their arenas."""

from trio_gpu._backends.records import DOWNLOAD, UPLOAD, command
from trio_gpu._core.commands import CommandBuffer

from .fakes import block_at, op

PINNED, MIRROR = 0x10000, 0x80000


def mirrored(buffer, shift=0):
    blocks = block_at(PINNED + shift, 4096), block_at(MIRROR + shift, 4096)
    return buffer.add_arena(*blocks, for_kernels=True)


def test_each_record_is_taken_once_after_its_waits():
    buffer = CommandBuffer()
    assert buffer.is_empty()
    buffer.add(op(1))
    assert buffer.take([op(0)]) == [op(0), op(1)]
    assert buffer.take([]) == []
    buffer.add(op(2))
    assert buffer.take([]) == [op(2)]
    assert (buffer.taken, buffer.submitted) == (2, 3)


def test_a_record_of_several_operations_counts_for_each():
    buffer = CommandBuffer()
    buffer.add(op(1), 3)
    assert b"".join(buffer.take([])) == op(1) and buffer.submitted == 3


def test_a_buffer_that_only_keeps_or_follows_something_is_not_empty():
    keeps, follows = CommandBuffer(), CommandBuffer()
    keeps.retained.add(object())
    follows.dependencies.append(object())
    assert not (keeps.is_empty() or follows.is_empty())


def test_an_arena_without_a_mirror_is_used_where_it_is():
    buffer, block = CommandBuffer(), block_at(PINNED, 4096)
    arena = buffer.add_arena(block, for_kernels=False)
    assert (buffer.staging, arena.address, arena.used) == (arena, PINNED, 0)
    arena.take(256, 256)
    assert arena.mirror == PINNED and buffer.retained == {block}
    buffer.finish()
    assert buffer.take([]) == []


def test_calls_share_one_copy_each_way():
    buffer = CommandBuffer()
    arena = mirrored(buffer)
    for number, result_bytes in enumerate([512, 256, 0]):
        arena.take(512, result_bytes)
        buffer.add(op(number))
    buffer.finish()
    assert len(buffer.retained) == 2
    assert buffer.take([]) == [
        command(UPLOAD, MIRROR, PINNED, 1536),
        *map(op, range(3)),
        command(DOWNLOAD, PINNED, MIRROR, 768),
    ]


def test_what_has_gone_up_does_not_go_up_again_over_a_kernels_results():
    buffer = CommandBuffer()
    arena = mirrored(buffer)
    arena.take(256, 256)
    buffer.add(op(1))
    buffer.take([])
    arena.take(512, 0)
    buffer.add(op(2))
    assert buffer.take([op(0)]) == [op(0), command(UPLOAD, MIRROR + 256, PINNED + 256, 512), op(2)]
    assert buffer.submitted == 5


def test_an_arena_with_no_results_does_not_come_down():
    buffer = CommandBuffer()
    mirrored(buffer).take(256, 256)
    mirrored(buffer, 4096).take(512, 0)
    buffer.finish()
    assert buffer.take([]) == [
        command(UPLOAD, MIRROR, PINNED, 256),
        command(UPLOAD, MIRROR + 4096, PINNED + 4096, 512),
        command(DOWNLOAD, PINNED, MIRROR, 256),
    ]


def test_a_timer_brackets_every_record_and_knows_which_are_shared():
    class Timer:
        def bracket(self, record, callbacks, *, by_caller):
            callbacks.append(by_caller)
            return [b"(", record, b")"]

    buffer = CommandBuffer(Timer())
    mirrored(buffer).take(256, 256)
    buffer.add(op(1))
    buffer.finish()
    taken = buffer.take([])
    assert taken[::3] == [b"("] * 3 and taken[4] == op(1) and taken[2::3] == [b")"] * 3
    assert buffer.callbacks == [True, False, False] and buffer.submitted == 9
