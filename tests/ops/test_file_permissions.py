"""`write_file` lets nobody read a file who could not before. The kernel is asked who can."""

import ctypes
import errno
import os
import stat
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import trio_gpu
from trio_gpu._ops.disk import Draft

OWNER, GROUP, GUEST, GUESTS = 5001, 6001, 5002, 6002
#: Each person's user and group. A new file is in our group unless it is given to another.
PEOPLE = {
    "owner": (OWNER, 7000),
    "member": (5003, GROUP),
    "guest": (GUEST, 7000),
    "one of the guests": (5004, GUESTS),
    "in our group": (5005, os.getegid()),
    "stranger": (5006, 7000),
}
TAGS = {"u": 1, "guest": 2, "g": 4, "guests": 8, "mask": 16, "o": 32}


def set_acl(path, kind, **rights):
    ids = {"guest": GUEST, "guests": GUESTS}
    entries = (struct.pack("<HHi", TAGS[k], bits, ids.get(k, -1)) for k, bits in rights.items())
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", b"\2\0\0\0" + b"".join(entries))
    except OSError as error:
        pytest.skip(f"this file system has no ACLs: {error}")


def readers(path):
    """Each person has a thread, since Linux lets a thread use files as another user and group."""

    def reads(user, group):
        libc = ctypes.CDLL(None)
        libc.setfsgid(group)
        libc.setfsuid(user)
        if (libc.setfsuid(-1), libc.setfsgid(-1)) != (user, group):
            raise PermissionError("this process cannot act as another user")
        try:
            os.close(os.open(path.name, os.O_RDONLY, dir_fd=folder))
        except PermissionError:
            return False
        return True

    def ask(ids):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(reads, *ids).result()

    folder = os.open(path.parent, os.O_PATH)
    try:
        return {name for name, ids in PEOPLE.items() if ask(ids)}
    finally:
        os.close(folder)


@pytest.fixture
def path(tmp_path):
    """An earlier file that belongs to somebody else."""
    tmp_path.chmod(0o755)
    (path := tmp_path / "file").write_bytes(b"earlier")
    groups = os.getgroups()
    try:
        os.chown(path, OWNER, GROUP)
        readers(path)
        os.setgroups([])  # or each person would be in those too
    except OSError:
        pytest.skip("needs to act as other users")
    yield path
    os.setgroups(groups)


async def write(path):
    async with trio_gpu.open_gpu_executor("cpu") as gpu:
        await gpu.write_file(path, await gpu.to_device(b"new"))
    assert path.read_bytes() == b"new"


def after(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def interposed(*args):
        result = real(*args)
        action()
        return result

    monkeypatch.setattr(owner, name, interposed)


def refuse(*args):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("kept", ["both", "group", "neither"])
@pytest.mark.parametrize(
    "earlier",
    [
        0o640,
        0o604,
        0o264,
        {"u": 6, "guest": 4, "g": 0, "mask": 4, "o": 0},
        {"u": 6, "guest": 0, "g": 4, "guests": 0, "mask": 4, "o": 4},
        {"u": 6, "guest": 6, "g": 6, "mask": 2, "o": 4},
    ],
    ids=["group", "all but group", "all but owner", "guest", "all but guests", "masked"],
)
async def test_at_no_moment_can_anybody_new_read(path, monkeypatch, earlier, kept):
    def chown(descriptor, owner, group, real=os.fchown):
        allowed = kept == "both" or (kept == "group" and owner == -1)
        (real if allowed else refuse)(descriptor, owner, group)

    def look():
        moments.extend(map(readers, path.parent.glob(".*")))

    if isinstance(earlier, int):
        path.chmod(earlier)
    else:
        set_acl(path, "access", **earlier)
    set_acl(path.parent, "default", u=7, guest=7, g=7, guests=7, mask=7, o=7)
    before, moments = readers(path), []
    monkeypatch.setattr(os, "fchown", chown)
    after(monkeypatch, Draft, "begin", look)
    for name in "fchown", "fchmod", "setxattr", "removexattr":
        after(monkeypatch, os, name, look)
    await write(path)
    assert moments
    assert set().union(*moments, readers(path)) <= before
    if kept == "both":
        assert readers(path) == before


async def test_an_acl_that_cannot_be_copied_leaves_the_file_private(path, monkeypatch):
    set_acl(path, "access", u=6, guest=0, g=4, mask=4, o=4)
    monkeypatch.setattr(os, "setxattr", refuse)
    await write(path)
    assert readers(path) == {"owner"}


async def test_a_new_file_inherits_its_folders_acl_as_with_open(path):
    set_acl(path.parent, "default", u=6, guest=4, g=0, mask=4, o=0)
    await write(new := path.with_name("new"))
    assert readers(new) == {"guest"}


@pytest.mark.parametrize("existed", [False, True])
async def test_a_file_that_is_made_private_during_the_write_stays_so(
    tmp_path, monkeypatch, existed
):
    def make_private():
        path.touch()
        path.chmod(0o600)

    path = tmp_path / "file"
    if existed:
        path.touch()
        path.chmod(0o644)
    after(monkeypatch, Draft, "begin", make_private)
    await write(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["system.nfs4_acl", "security.selinux"])
async def test_other_systems_rules_are_copied(tmp_path, monkeypatch, name):
    """The file system is made up, since these need a server or a policy."""

    def getxattr(file, asked):
        if asked != name:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return b"inherited" if isinstance(file, int) else b"the earlier rules"

    (tmp_path / "file").touch()
    given = []
    monkeypatch.setattr(os, "getxattr", getxattr)
    monkeypatch.setattr(os, "setxattr", lambda descriptor, *attribute: given.append(attribute))
    await write(tmp_path / "file")
    assert given == [(name, b"the earlier rules")]
