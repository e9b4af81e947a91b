import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import trio
from numba import cuda

import trio_gpu
from trio_gpu._timeline.spans import MOST_SPANS, Span
from trio_gpu.testing import hold

SVG = "{http://www.w3.org/2000/svg}"


@cuda.jit
def double(a):
    i = cuda.grid(1)
    if i < a.size:
        a[i] *= 2


def timeline_of(spans):
    timeline = trio_gpu.Timeline()
    for span in spans:
        timeline._recording.add(span)
    return timeline


def picture(timeline, folder):
    timeline.save(folder / "t.svg")
    return ElementTree.parse(folder / "t.svg").getroot()


def words(root):
    return [element.text for element in root.iter(f"{SVG}text")]


def trace(timeline, folder):
    timeline.save(str(folder / "t.json"))
    return json.loads((folder / "t.json").read_bytes())


def spans_of(trace, kind):
    return [event for event in trace["traceEvents"] if event.get("cat") == kind]


def thread_names(trace):
    events = trace["traceEvents"]
    return [event["args"]["name"] for event in events if event["name"] == "thread_name"]


async def job(gpu):
    x = await gpu.to_device(np.ones(100))
    await gpu.launch(double, x, grid=1, block=128)
    assert (await gpu.to_host(x) == 2).all()


@pytest.mark.parametrize("overlap", [False, True])
async def test_it_shows_each_tasks_work_and_each_real_sync(gpu_device, tmp_path, overlap):
    timeline = trio_gpu.Timeline()
    async with trio_gpu.open_gpu_executor(gpu_device, timeline=timeline) as gpu:
        await gpu.prepare(double, np.ones(1))
        await gpu.gather(lambda gpu: job(gpu), lambda gpu: job(gpu), overlap=overlap)
        statistics = gpu.statistics()
    saved = trace(timeline, tmp_path)

    assert len(spans_of(saved, "sync")) == statistics.syncs == (2 if overlap else 1)
    assert len(spans_of(saved, "wait")) == statistics.checkpoints == 2
    for task in ("job 0", "job 1"):
        device = spans_of(saved, "copy") + spans_of(saved, "kernel")
        own = sorted((e for e in device if e["args"]["task"] == task), key=lambda e: e["ts"])
        assert [e["name"] for e in own] == ["upload 800 B", "double", "download 800 B"]
    assert len({event["tid"] for event in spans_of(saved, "kernel")}) == (2 if overlap else 1)

    contexts = ["fork 1", "fork 2"] if overlap else ["main"]
    for name in ("CPU", "GPU", "job 0", "job 1", *contexts):
        assert name in words(picture(timeline, tmp_path))
        assert name in str(timeline)


async def test_kernels_are_in_device_time_and_a_cancelled_wait_is_kept(gpu_device, tmp_path):
    timeline = trio_gpu.Timeline()
    async with trio_gpu.open_gpu_executor(gpu_device, timeline=timeline) as gpu:
        x = await gpu.empty(100, np.float64)
        await gpu.prepare(double, x)
        with hold(gpu):
            await gpu.launch(double, x, grid=1, block=128)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(gpu.synchronize, name="impatient")
                while not gpu.statistics().syncs:
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
    saved = trace(timeline, tmp_path)
    (call,), (wait,), (kernel,) = (spans_of(saved, kind) for kind in ("call", "wait", "kernel"))
    assert wait["args"]["task"] == "impatient"
    assert call["ts"] < wait["ts"]
    if gpu_device == "cpu":  # a GPU's clock is only matched to the host's to some microseconds
        assert kernel["ts"] >= wait["ts"] + wait["dur"]


def test_text_puts_each_span_in_its_place():
    timeline = timeline_of(
        [
            Span("call", "scale", "main", "worker", 1, 100, 100.02),
            Span("wait", "wait", "main", "worker", 1, 100.02, 101),
            Span("sync", "sync for 1 task", "main", "", 0, 100.5, 101),
            Span("copy", "upload 8 B", "main", "worker", 1, 100.1, 100.2),
            Span("kernel", "scale", "main", "worker", 1, 100.2, 100.8),
        ]
    )
    task, sync, device, axis, _ = str(timeline).splitlines()
    assert task.split("│")[1] == "▌" + "·" * 49
    assert sync.split("│")[1] == " " * 25 + "═" * 24 + "╡"
    assert device.split("│")[1] == " " * 5 + "░" * 5 + "█ scale " + "█" * 22 + " " * 10
    assert axis.split() == ["0", "1", "s"]


def test_bars_are_drawn_to_scale(tmp_path):
    spans = [
        Span("kernel", "k", "main", "t", 1, 5, 5.001),
        Span("kernel", "k", "main", "t", 1, 5.002, 5.004),
    ]
    root = picture(timeline_of(spans), tmp_path)
    short, long = (rect for rect in root.iter(f"{SVG}rect") if len(rect))
    assert [short[0].text, long[0].text] == ["k: 1 ms", "k: 2 ms"]
    width = pytest.approx(float(long.get("width")), abs=1)
    assert 2 * float(short.get("width")) == width
    assert float(long.get("x")) - float(short.get("x")) == width


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("</text><script>", "</text><script>"),
        ("a&b \"c\" 'd' ]]>", "a&b \"c\" 'd' ]]>"),
        ("a\0\n\x1b[2J", r"a\x00\n\x1b[2J"),
        ("\ud800\uffff\u202e", r"\ud800\uffff\u202e"),
        ("計算 é 🙂", "計算 é 🙂"),
    ],
    ids=["markup", "quotes", "controls", "surrogates", "wide"],
)
def test_names_stay_text(tmp_path, name, shown):
    timeline = timeline_of(Span(kind, name, "main", name, 1, 0, 1) for kind in ("wait", "kernel"))
    root = picture(timeline, tmp_path)
    assert words(root).count(shown) == 2
    tags = {element.tag.removeprefix(SVG) for element in root.iter()}
    assert tags == {"svg", "style", "rect", "path", "text", "title"}
    saved = trace(timeline, tmp_path)
    assert shown in thread_names(saved)
    assert spans_of(saved, "kernel")[0]["name"] == shown
    assert shown in str(timeline)
    assert all(line.isprintable() for line in str(timeline).split("\n"))


def test_long_names_keep_their_ends(tmp_path):
    names = ["server.main.<locals>.handle_request", "package." * 10 + "worker", "x" * 10**6]
    timeline = timeline_of(Span("kernel", name, "main", name, 1, 0, 1) for name in names)
    for name in names:
        timeline._recording.add(Span("wait", "wait", "main", name, 1, 0, 1))
    assert "handle_request" in words(picture(timeline, tmp_path))
    assert ".package.worker" in str(timeline)
    assert max(map(len, str(timeline).splitlines())) <= 80
    assert len(json.dumps(trace(timeline, tmp_path))) < 10_000


def test_a_long_busy_run_is_bounded_and_says_what_was_left_out(tmp_path):
    kinds = itertools.cycle(["call", "wait", "sync", "copy", "kernel"])
    tasks = np.random.default_rng(0).integers(3000, size=MOST_SPANS + 1234).tolist()
    timeline = timeline_of(
        Span(next(kinds), "work", f"fork {task}", f"task {task}", task, i, i + 0.5)
        for i, task in enumerate(tasks)
    )
    assert repr(timeline) == "<Timeline of 100,000 spans>"

    text = str(timeline)
    assert len(text.splitlines()) <= 20
    root = picture(timeline, tmp_path)
    assert int(root.get("height")) < 700
    assert (tmp_path / "t.svg").stat().st_size < 500_000
    for shown in (text, " ".join(words(root))):
        assert "first 1,234 spans were dropped" in shown
        assert "2,993 more tasks" in shown
        assert "more contexts" in shown

    saved = trace(timeline, tmp_path)
    assert sum(event["ph"] == "X" for event in saved["traceEvents"]) == MOST_SPANS
    assert "1,234" in saved["otherData"]["notes"][0]


def test_overlapping_spans_get_perfetto_threads_of_their_own(tmp_path):
    times = [(0, 2), (1, 3), (2, 4)]
    saved = trace(timeline_of(Span("sync", "s", "main", "", 0, *t) for t in times), tmp_path)
    first, second, third = sorted(spans_of(saved, "sync"), key=lambda event: event["ts"])
    assert first["tid"] == third["tid"] != second["tid"]
    assert (second["ts"], second["dur"]) == (1e6, 2e6)


def test_an_empty_timeline_says_so(tmp_path):
    timeline = trio_gpu.Timeline()
    assert str(timeline) == "Nothing has been recorded."
    assert str(timeline) in words(picture(timeline, tmp_path))
    assert thread_names(trace(timeline, tmp_path)) == []


def test_an_instant_is_still_visible(tmp_path):
    timeline = timeline_of([Span("kernel", "k", "main", "t", 1, 7, 7)])
    assert "█" in str(timeline).splitlines()[0]
    (bar,) = (rect for rect in picture(timeline, tmp_path).iter(f"{SVG}rect") if len(rect))
    assert float(bar.get("width")) >= 1


@pytest.mark.parametrize("name", ["t.png", "t", "t.svg.gz"])
def test_other_formats_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"\.json .* \.svg"):
        trio_gpu.Timeline().save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("present", [False, True])
async def test_the_device_is_timed_only_for_a_timeline(gpu, gpu_device, monkeypatch, present):
    queues, stamps = type(gpu._lane.queue), []
    stamp = queues.stamp
    monkeypatch.setattr(queues, "stamp", lambda queue: stamps.append(queue) or stamp(queue))
    timeline = trio_gpu.Timeline() if present else None
    async with trio_gpu.open_gpu_executor(gpu_device, timeline=timeline) as other:
        await other.run(double, np.ones(4), grid=1, block=4)
    assert bool(stamps) == present
