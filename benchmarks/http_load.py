"""Connections to a server on loopback, each of which asks again as soon as it has a reply.

They ignore `Retry-After`, as the worst clients do. A full HTTP client costs as much for a request
as the server does, so this speaks just enough HTTP.
"""

import asyncio
import collections
import json
import random
import re
import time
from typing import NamedTuple

#: One answer in so many is parsed, and returned to be checked.
_SAMPLE = 50
_PATIENCE = 60


class Results(NamedTuple):
    """Of the replies that came while they were being counted."""

    #: For each with status 200, the seconds since its request was sent.
    latencies: list[float]
    #: Places in the list of texts, each with the embedding that came for it.
    samples: list[tuple[int, list[float]]]
    statuses: collections.Counter[int]


def _request(text):
    body = json.dumps({"text": text}).encode()
    head = b"POST /embed HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return head + b"content-length: %d\r\n\r\n" % len(body) + body


async def _load(port, texts, connections, warm_up, seconds, seed, all_connected):
    rng, requests = random.Random(seed), [_request(text) for text in texts]
    results = Results([], [], collections.Counter())

    async def keep_asking(reader, writer):
        while (sent := time.monotonic()) < end:
            place = rng.randrange(len(texts))
            writer.write(requests[place])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if begin <= (now := time.monotonic()) < end:
                status = int(head.split()[1])
                results.statuses[status] += 1
                if status == 200:
                    if len(results.latencies) % _SAMPLE == 0:
                        results.samples.append((place, json.loads(body)["embedding"]))
                    results.latencies.append(now - sent)
        writer.close()

    # A busy server accepts connections slowly, so all are made before any of them asks.
    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connections)]
    all_connected.wait(_PATIENCE)
    begin = time.monotonic() + warm_up
    end = begin + seconds
    async with asyncio.timeout(warm_up + seconds + _PATIENCE), asyncio.TaskGroup() as group:
        for reader, writer in streams:
            group.create_task(keep_asking(reader, writer))
    return results


def load(port, texts, connections, warm_up, seconds, seed, all_connected):
    """The `Results` of `seconds` after `warm_up`. `all_connected` is the clients' barrier."""
    return asyncio.run(_load(port, texts, connections, warm_up, seconds, seed, all_connected))
