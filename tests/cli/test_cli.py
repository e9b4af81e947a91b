import io
import json
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import trio
from support.common import environment

from trio_gpu import crypto
from trio_gpu._backends import discovery
from trio_gpu._cli import demo, job, main, reference
from trio_gpu.testing import inject_fault

COMMAND = [sys.executable, "-m", "trio_gpu"]


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(demo, "_RUNS", 3)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(discovery, "has_nvidia_gpu", lambda: False)
    monkeypatch.delenv("TRIO_GPU_DEVICE", raising=False)


def test_the_main_job_three_ways(gpu_device, tmp_path, capsys):
    assert main(["--device", gpu_device, "--timeline", str(tmp_path / "t.svg")]) == 0
    out, err = capsys.readouterr()
    table = re.findall(r"^(One|Coalesced|Overlapped).* (\d+) +(\d+) +[\d.,]+ .?s$", out, re.M)
    assert table == [("One", "2", "2"), ("Coalesced", "2", "1"), ("Overlapped", "2", "2")]
    assert re.findall(r"^GPU (main|fork 1)", out, re.M) == ["main", "main", "fork 1"]
    assert re.search(r"^256 checkpoints, 1 real sync and [2-4] launches", out, re.M)
    assert "Compiling" in err
    words = list(ElementTree.parse(tmp_path / "t.svg").getroot().itertext())
    assert set(job.WAYS) <= set(words)
    assert words.count("sync of main") == 2  # the third way syncs its forks


def test_without_a_gpu_it_says_so_and_does_not_warn(no_gpu, tmp_path, capsys, recwarn):
    assert main(["--timeline", str(tmp_path / "t.json")]) == 0
    assert "No NVIDIA GPU was found, so this uses the CPU device" in capsys.readouterr().out
    assert not [warning for warning in recwarn if "GPU" in str(warning.message)]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    processes = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert processes == [f"{way}: {side}" for way in job.WAYS for side in ("CPU", "GPU")]


def test_the_reference_matches_fips_197():
    block = bytes.fromhex("00112233445566778899aabbccddeeff")
    assert reference.encrypt_block(bytes(range(16)), block).hex() == (
        "69c4e0d86a7b0430d8cdb78070b4c55a"
    )


def test_a_wrong_digest_is_noticed(gpu_device, monkeypatch, capsys):
    real = crypto.sha256
    monkeypatch.setattr(crypto, "sha256", lambda gpu, data: real(gpu, data[:-1]))
    assert main(["--device", gpu_device]) == 1
    assert "differs from hashlib's" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sha256", "aes_ctr"])
def test_a_wrong_result_in_the_crowd_is_noticed(gpu_device, monkeypatch, capsys, name):
    real = getattr(crypto, name)

    async def spoiled(*args, **options):
        result = await real(*args, **options)
        return result[::-1] if "data" in options else result

    monkeypatch.setattr(crypto, name, spoiled)
    assert main(["--device", gpu_device]) == 1
    assert "in a shared launch" in capsys.readouterr().err


def test_a_missing_last_block_is_noticed(gpu_device, monkeypatch, capsys):
    real = crypto.aes_ctr

    async def short(gpu, key, counter, data, out=None):
        return await real(gpu, key, counter, data[:-16], out=None if out is None else out[:-16])

    monkeypatch.setattr(crypto, "aes_ctr", short)
    assert main(["--device", gpu_device]) == 1
    assert "is wrong in block" in capsys.readouterr().err


def test_a_fault_is_a_message(monkeypatch, capsys):
    async def fault(gpu, data):
        inject_fault(gpu)
        await gpu.synchronize()

    monkeypatch.setattr(crypto, "sha256", fault)
    assert main(["--device", "cpu"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("trio-gpu: ")


def test_an_absent_gpu_is_a_message(capsys):
    assert main(["--device", "cuda:99"]) == 1
    assert re.match("trio-gpu: .*(driver|cuda:99)", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "tpu"], "unknown device 'tpu'"),
        (["--timeline", "t.png"], ".svg for a picture"),
        (["--timeline", "absent/t.svg"], "there is no folder 'absent'"),
        (["--timeline", "folder.svg"], "is a folder"),
        (["info", "--timeline", "t.svg"], "has no timeline"),
        (["inf"], "invalid choice"),
    ],
)
def test_bad_usage_is_refused_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.svg").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    out, err = capsys.readouterr()
    assert message in err
    assert not out


def test_ctrl_c_while_compiling(tmp_path):
    # A test run that was started in the background would hand down "ignore".
    with subprocess.Popen(
        ["env", "--default-signal=INT", *COMMAND, "--device", "cpu"],
        env=environment(TRIO_GPU_CACHE_DIR=str(tmp_path)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        seen = b""
        while not seen.endswith(b"..."):
            seen += (byte := process.stderr.read(1))
            assert byte, seen
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read().decode()
    assert process.returncode == 130, rest
    assert rest.strip(".\n") == "trio-gpu: interrupted"


@pytest.mark.parametrize(("terminal", "shown"), [(False, "Busy ..... 2.5 s"), (True, "|\b/\b-\b")])
async def test_progress_moves_while_it_waits(terminal, shown, monkeypatch, autojump_clock):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    async with demo.working("Busy"):
        await trio.sleep(2.5)
    assert shown in stream.getvalue()


def test_info_names_versions_and_the_device(gpu_device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRIO_GPU_CACHE_DIR", str(tmp_path))
    (tmp_path / "a.bin").write_bytes(bytes(1 << 20))
    assert main(["info", "--device", gpu_device]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert f"trio {trio.__version__}" in out
    assert "(1 kernels, 1.0 MiB)" in out
    if gpu_device == "cpu":
        assert "Device in use CPU" in out
    else:
        assert re.search(r"driver for CUDA \d.* toolkit \d.* Device in use .*\(cuda:\d\)", out)


def test_info_says_how_to_mend_things(no_gpu, tmp_path, monkeypatch, capsys):
    from numba.cuda.cudadrv import nvvm

    def missing():
        raise OSError("libnvvm.so was not found")

    monkeypatch.setattr(nvvm, "NVVM", missing)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRIO_GPU_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["info"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "pip install 'numba-cuda[cu1" in out
    assert "Set TRIO_GPU_CACHE_DIR" in out
    assert "because no NVIDIA GPU was found" in out
    assert main(["info", "--device", "cuda:99"]) == 1


@pytest.mark.parametrize("arguments", [[], ["info"]])
def test_numbas_simulator_is_explained(arguments):
    env = environment(NUMBA_ENABLE_CUDASIM="1")
    result = subprocess.run([*COMMAND, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Unset it" in " ".join((result.stdout + result.stderr).split())
    assert "Traceback" not in result.stderr
