"""The Merkle tree hash of RFC 9162, section 2.1.1.

The RFC splits a list of leaves at the largest power of two below its length. Pairing nodes level by
level, and moving an odd one up unchanged, builds the same tree. It follows that each aligned run of
2**k leaves is a subtree of its own. So the data can go through the device in such pieces, each
leaving only its root, and those roots are then a level of the tree like any other.
"""

from __future__ import annotations

import numpy as np

from .. import DeviceArray, GpuContext
from .._api import library
from ._batch import Batch
from ._inputs import HostBytes, deliver, on_device, public_call
from ._kernels.sha256 import DIGEST_BYTES, LEAF_TAG, hash_level
from ._launches import launch_over
from ._messages import read_chunks
from ._pieces import spans
from ._sha256 import PLAIN, Scheme, hash_one, plan_for, rows_launch, warn_if_long

_LEAF = Scheme(tag=LEAF_TAG)


@public_call
async def merkle_root(gpu: GpuContext, data: object, chunk_size: int = 4096) -> bytes:
    """A 32-byte fingerprint of `data`, computed in parallel: the root of a SHA-256 Merkle tree.

    Each `chunk_size` bytes are a leaf, and the last may be short. The root depends on `chunk_size`,
    and is not the SHA-256 of the data.
    """
    leaves = await read_chunks(gpu, data, chunk_size)
    warn_if_long(leaves, "a smaller chunk_size is faster, but gives another root")
    if leaves.count == 0:
        return (await hash_one(gpu, leaves.data, PLAIN)).tobytes()
    nodes = await _subtree_roots(gpu, leaves, are_leaves=True)
    while nodes.size > DIGEST_BYTES:
        nodes = await _subtree_roots(gpu, Batch.chunks(nodes, DIGEST_BYTES), are_leaves=False)
    return nodes.tobytes()


async def _subtree_roots(gpu: GpuContext, level: Batch, *, are_leaves: bool) -> HostBytes:
    """The roots of the largest subtrees over `level` that fit in a piece."""
    plan = plan_for(gpu, level)
    fitting = next(plan.pieces()).stop
    width = level.count if level.count <= fitting else 1 << (fitting.bit_length() - 1)
    roots = np.empty((-(-level.count // width), DIGEST_BYTES), np.uint8)

    async def reduce_piece(gpu: GpuContext, span: slice) -> None:
        piece, root = level.part(span), roots[span.start // width]
        if plan.is_long(span):
            root[:] = await hash_one(gpu, piece.data, _LEAF)
            return
        nodes = await on_device(gpu, piece.data)
        launches = []
        if are_leaves:
            data, nodes = nodes, await library.empty(gpu, piece.count * DIGEST_BYTES)
            launches.append(rows_launch(data, piece.longest, nodes, _LEAF))
        await deliver(gpu, await _queue_levels(gpu, nodes, launches), root)

    await plan.each(gpu, spans(level.count, width), reduce_piece)
    return roots.reshape(-1)


async def _queue_levels(
    gpu: GpuContext, nodes: DeviceArray, launches: list[library.Call]
) -> DeviceArray:
    """Queue `launches`, then every level above `nodes`, which it overwrites. Returns the root."""
    count = nodes.nbytes // DIGEST_BYTES
    spare = await library.empty(gpu, (count + 1) // 2 * DIGEST_BYTES)
    while count > 1:
        count = (count + 1) // 2
        parents = spare[: count * DIGEST_BYTES]
        launches.append(launch_over(count, hash_level, nodes, parents, PLAIN.state))
        nodes, spare = parents, nodes
    await library.launch_together(gpu, *launches)
    return nodes
