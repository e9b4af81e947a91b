"""Starting Python programs without paying for their imports each time.

Importing the package takes two seconds, PyTorch and transformers take five more, and the tests
start hundreds of programs. So in a test marked `quick_starts`, `subprocess.Popen` asks a server to
fork instead. The server has imported the package, and any modules that the mark names:

    @pytest.mark.quick_starts("torch")
    def test_a_program():
        subprocess.run([sys.executable, "program.py"], check=True)

The fork gets the arguments, environment, folder, descriptors and process group that were asked for.
It is the caller's own child, to be waited for and signalled as ever, and it ends as any program
does. The programs that it starts are forks too.

Do not mark a test that must act before the package is imported. On a GPU and under a sanitizer the
mark does nothing, so there every program starts in the ordinary way.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

#: For the programs that run a model.
MODELS = (
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "fastapi",
)

_PR_SET_CHILD_SUBREAPER = 36
#: Such variables are read only as a process starts or imports, so each value needs its own server.
_READ_AT_START = ("LD_", "PYTHON", "NUMBA_", "HF_", "OMP_", "LANG", "LC_")
_OrdinaryPopen = subprocess.Popen
#: The socket to each of this process's servers, by its modules and its variables.
_servers = {}
_one_request_at_a_time = threading.Lock()


def _forget_servers():
    while _servers:
        _servers.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_servers)
atexit.register(_forget_servers)


def _popen_class(modules):
    class Popen(_OrdinaryPopen):
        def __init__(self, args, **options):
            self._options = options
            super().__init__(args, **options)

        def _execute_child(self, args, *others):
            if (request := _request(args, self._options)) is None:
                return super()._execute_child(args, *others)
            pipes = others[9:15]  # the reading and writing ends of stdin, stdout and stderr
            standard = enumerate([pipes[0], pipes[3], pipes[5]])
            files = {number: number if end == -1 else end for number, end in standard}
            files |= {number: number for number in self._options.get("pass_fds", ())}
            self.pid, self._child_created = _ask(modules, request, files), True
            self._close_pipe_fds(*pipes)

    return Popen


def quick_starts(*modules):
    """A context manager, in which programs start as they do under the mark."""
    return mock.patch.object(subprocess, "Popen", _popen_class(modules))


def _request(args, options):
    """None for anything but a script, `-m` or `-c`, in this Python and with no other option."""
    if isinstance(args, str) or os.fsdecode(args[0]) != sys.executable or "preexec_fn" in options:
        return None
    arguments = [os.fsdecode(each) for each in args[2 if args[1] == "-B" else 1 :]]
    if arguments[0] == "-mpytest":  # as pytester spells it
        arguments[:1] = "-m", "pytest"
    if arguments[0].startswith("-") and arguments[0] not in ("-m", "-c"):
        return None
    variables = os.environ if options.get("env") is None else options["env"]
    return SimpleNamespace(
        arguments=arguments,
        variables={name: os.fsdecode(value) for name, value in variables.items()},
        folder=os.path.abspath(options.get("cwd") or "."),
        new_session=options.get("start_new_session"),
        group=options.get("process_group"),
    )


def _key(modules, variables):
    names = [name for name in variables if name.startswith(_READ_AT_START) and name != "PYTHONPATH"]
    return modules, frozenset((name, variables[name]) for name in names)


def _socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _start_server(modules, variables):
    ours, theirs = _socket_pair()
    roots = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    program = f"__import__('importlib').import_module('{__name__}')._main()"
    with theirs:
        server = _OrdinaryPopen(
            [sys.executable, "-c", program, str(theirs.fileno()), *modules],
            env=variables | {"PYTHONPATH": roots},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # Python notes at the start whether it can seek there
            pass_fds=[theirs.fileno()],
        )
    server.stdout.close()
    server.returncode = 0  # nobody waits for it: it ends when this process does
    return ours


def _ask(modules, request, files):
    """The server forks twice, and the middle process exits. Meanwhile we adopt orphans."""
    key, prctl = _key(modules, request.variables), ctypes.CDLL(None).prctl
    request.numbers = list(files)
    with _one_request_at_a_time:
        if key not in _servers:
            _servers[key] = _start_server(modules, request.variables)
        server = _servers.pop(key)  # after an interruption, its next answer would be a stale one
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(server, [pickle.dumps(request)], list(files.values()))
            # The fork says its id when it is ready, and the server says 0 when the fork is ours.
            pid = int(server.recv(32)) + int(server.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        _servers[key] = server
    return pid


def is_server(pid):
    """For tests that count a process's children."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text() == "fork server\n"
    return False


def _main():
    from numba import cuda

    from trio_gpu._backends.cpu import native

    connection, modules = socket.socket(fileno=int(sys.argv[1])), tuple(sys.argv[2:])
    variables = dict(os.environ)
    Path("/proc/self/comm").write_text("fork server")
    for name in ("pytest", "hypothesis", *modules):
        with contextlib.suppress(ImportError):  # the program will say so, if it needs it
            importlib.import_module(name)
    native.compile_kernel(cuda.jit(lambda: None), ())  # a process's first compile is slow
    del sys.path[:3]  # the folder, and the two roots
    gc.freeze()
    _run(_serve(connection, _key(modules, variables)))


def _serve(connection, key):
    """Returns only in a fork, with the arguments of its program."""
    while True:
        message, files, _, _ = socket.recv_fds(connection, 1 << 17, 64)
        if not message:
            os._exit(0)
        if middle := os.fork():
            for file in files:
                os.close(file)
            os.waitpid(middle, 0)
            connection.send(b"0")
            continue
        if os.fork():
            os._exit(0)
        request = pickle.loads(message)
        if request.new_session:
            os.setsid()
        elif request.group is not None:
            os.setpgid(0, request.group)
        # Only an ancestor can adopt, so the program gets a server of its own. But a new session is
        # a replica's, whose parent waits until nothing is left in it.
        ours, theirs = _socket_pair()
        if not request.new_session and not os.fork():
            for file in (connection.detach(), ours.detach(), *files):
                os.close(file)
            connection = theirs
            continue
        theirs.close()
        Path("/proc/self/comm").write_text("python")
        with connection:
            connection.send(b"%d" % os.getpid())
        with _take_over(request, files, ours) as server:
            subprocess.Popen = _OrdinaryPopen
            if not request.new_session:
                subprocess.Popen, _servers[key] = _popen_class(key[0]), server.dup()
        return request.arguments


def _take_over(request, files, server):
    """Becomes the process that was asked for. Returns `server`, moved out of the files' way."""
    files = [*files, server.detach()]
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request.numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside[:-1], request.numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.variables)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return socket.socket(fileno=aside[-1])


def _run(arguments):
    """As Python's command line does."""
    main = vars(sys.modules["__main__"])
    match arguments:
        case ["-c", source, *others]:
            sys.argv[:], sys.path[:0] = ["-c", *others], [""]
            exec(source, main)
        case ["-m", module, *others]:
            sys.argv[:], sys.path[:0] = ["-m", *others], [os.getcwd()]
            runpy._run_module_as_main(module)
        case [script, *_]:
            path = Path(script).resolve()
            sys.argv[:], sys.path[:0], main["__file__"] = arguments, [str(path.parent)], str(path)
            exec(compile(path.read_bytes(), path, "exec"), main)
