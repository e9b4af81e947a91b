"""The system calls of `read_file` and `write_file`. Every method blocks, and so runs in a thread.

Making an object opens nothing. A file is opened only just before its bytes are moved, so calls that
are waiting for memory or for the device hold no descriptor. Native threads do the moving.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

_KINDS = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}

_WRITE_IT_YOURSELF = "fetch the bytes with gpu.to_host, and write them yourself"
#: What renaming gives on a file that is itself a mount, and on the mounts of object stores.
_CANNOT_RENAME = {errno.EBUSY, errno.ENOSYS, errno.EPERM, errno.ENOTSUP, errno.EXDEV}
_CANNOT_CREATE = {errno.EACCES, errno.EPERM, errno.EROFS}
_SAMPLE_BYTES = 512

_POSIX_ACL, _NFS_ACL, _LABEL = "system.posix_acl_access", "system.nfs4_acl", "security.selinux"
#: A POSIX ACL is a version number, and then entries: a tag, the rights, and a user or a group.
_VERSION_BYTES, _ENTRY = 4, struct.Struct("<HHI")
_OWNER, _GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x10, 0x20
_READ, _ALL = 0o4, 0o7


class Resized(Exception):
    """The file no longer has the size that it was measured with. Nothing has been read."""


class File:
    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = -1

    @property
    def needs_closing(self) -> bool:
        return self._descriptor >= 0

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    @contextlib.contextmanager
    def _naming_it(self) -> Iterator[None]:
        """Put the caller's path in any `OSError`, which would name no file or our temporary one."""
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, self.path) from None

    def error(self, code: int) -> OSError:
        """The exception for a native thread's errno, or for -1 if the file ended too soon."""
        if code > 0:
            return _system_error(code, self.path)
        return OSError(
            f"{self.path!r} ended too soon: it shrank while it was read, or the size that it "
            "reports is not true"
        )

    def _check_regular(self, status: os.stat_result, advice: str) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise _system_error(errno.EISDIR, self.path)
        if not stat.S_ISREG(status.st_mode):
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), "a device")
            raise OSError(f"{self.path!r} is {kind}, not a regular file: {advice}")


class Source(File):
    """A file to read. Once it is open, it does not matter if another takes its name."""

    def measure(self, keep_open: bool) -> int:
        """Returns its size. A `stat` would not do: on NFS, only opening a file refreshes that."""
        try:
            self._size = self._open()
            return self._size
        finally:
            if not keep_open:
                self.close()

    def _open(self) -> int:
        advice = "read it yourself, and pass the bytes to gpu.to_device"
        # Check before opening. Opening a pipe would wait for a writer, or would wake a waiting one.
        self._check_regular(os.stat(self.path), advice)
        # The flags keep this harmless if a pipe or a terminal has taken the name since the check.
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        with self._naming_it():
            self._check_regular(status := os.fstat(self._descriptor), advice)
            os.set_blocking(self._descriptor, True)
            if not status.st_size and os.pread(self._descriptor, 1, 0):
                status = os.fstat(self._descriptor)
                if not status.st_size:
                    raise OSError(
                        f"{self.path!r} has contents but a size of 0, as files in /proc do: "
                        + advice
                    )
        self._modified = status.st_mtime_ns
        return status.st_size

    def begin(self, offset: int, nbytes: int) -> int:
        """Open the file for reading that range, and return its descriptor."""
        if not self.needs_closing and self._open() != self._size:
            raise Resized
        self._range = range(offset, offset + nbytes)
        with self._naming_it():
            self._sample = self._read_sample()
        return self._descriptor

    def end(self) -> None:
        with self._naming_it():
            self._check_unchanged()
            self.close()

    def _read_sample(self) -> bytes:
        last = self._range[-_SAMPLE_BYTES:]
        return os.pread(self._descriptor, len(last), last.start)

    def _check_unchanged(self) -> None:
        """Raise if the file was overwritten during the read.

        Appending does no harm. If the file has grown, a sample of the range tells whether it was
        only appended to.
        """
        now = os.fstat(self._descriptor)
        if now.st_size > self._size:
            unchanged = self._read_sample() == self._sample
        else:
            unchanged = (now.st_size, now.st_mtime_ns) == (self._size, self._modified)
        if not unchanged:
            raise OSError(
                f"{self.path!r} was overwritten while it was read, so the result could be a mix of "
                "old and new. Read it again, or have its writer rename a new file into its place"
            )


class Draft(File):
    """A temporary file in the target's folder. Once it is whole, it is renamed to the target."""

    _draft: str | None = None

    @property
    def needs_closing(self) -> bool:
        return self._draft is not None

    def check(self) -> None:
        """Refuses a path that will not do, and opens nothing."""
        with self._naming_it():
            exists = self._earlier_file() is not None
            # As with `open`, a link stays, and the file that it leads to gets the contents.
            self._target = os.path.realpath(self.path)
            if exists and not os.path.exists(self._target):
                raise OSError(
                    f"{self.path!r} is an open file with no name, so no whole new file can take "
                    f"its place: {_WRITE_IT_YOURSELF}"
                )

    def begin(self) -> int:
        """Returns the draft's descriptor."""
        with self._naming_it():
            folder = os.path.dirname(self._target)
            draft = os.path.join(folder, f".unfinished-{os.urandom(8).hex()}")
            earlier = self._earlier = self._permissions_now()
            # Nobody may open the draft who could not have opened the earlier file.
            mode = 0o666 if earlier is None else earlier.private_mode
            try:
                self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except OSError as error:
                if earlier is None or error.errno not in _CANNOT_CREATE:
                    raise
                raise _explained(error, "its folder allows no new file to be made") from None
            self._draft = draft
        return self._descriptor

    def _permissions_now(self) -> Permissions | None:
        try:
            self._check_regular(status := os.stat(self._target), _WRITE_IT_YOURSELF)
            return Permissions.of(self._target, status)
        except FileNotFoundError:
            return None

    def _earlier_file(self) -> os.stat_result | None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            # `realpath` would drop a final slash, and step back out of a folder that is missing.
            folder, name = os.path.split(_end_of_links(self.path))
            if not name or not os.path.isdir(folder or os.curdir):
                raise
            return None
        self._check_regular(status, _WRITE_IT_YOURSELF)
        # A rename needs only the folder's permission, so we check the file's ourselves.
        if not os.access(self.path, os.W_OK, effective_ids=True):
            raise _system_error(errno.EACCES, self.path)
        return status

    def publish(self, check_cancelled: Callable[[], None]) -> None:
        """Flush the draft to disk, and rename it to the target.

        `check_cancelled` is called before and after the slow flush, while the call can still be
        undone.
        """
        assert self._draft is not None
        with self._naming_it():
            check_cancelled()
            # Without this, a power cut could leave the name with only some of the contents. Some
            # file systems also report a full disk only now.
            os.fsync(self._descriptor)
            check_cancelled()
            # The file may have been made private, or made at all, since the draft was opened.
            if earlier := self._permissions_now() or self._earlier:
                earlier.give_to(self._descriptor)
            super().close()
            try:
                os.replace(self._draft, self._target)
            except OSError as error:
                if error.errno not in _CANNOT_RENAME:
                    raise
                cause = "its mount or its folder allows no file to be renamed to this name"
                raise _explained(error, cause) from None
        self._draft = None
        # Sync the folder, so that the rename survives a power cut. An error here is ignored,
        # because the earlier file is already gone.
        with contextlib.suppress(OSError):
            folder = os.open(os.path.dirname(self._target), os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def close(self) -> None:
        """Delete any draft.

        One is left only if the call has failed, so we ignore errors that would hide that failure.
        """
        with contextlib.suppress(OSError):
            super().close()
        if self._draft is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._draft)
            self._draft = None


def _end_of_links(path: str) -> str:
    """Follow symbolic links to their end. `stat` has already shown that they form no loop."""
    while os.path.islink(path):
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return path


def _system_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _explained(error: OSError, cause: str) -> OSError:
    return OSError(
        error.errno,
        f"{error.strerror}. write_file writes a new file and then renames it, but {cause}. Write "
        "to an ordinary folder and copy the file from there (in a container, mount the folder and "
        f"not the file), or {_WRITE_IT_YOURSELF}",
    )


class Permissions(NamedTuple):
    """Those of a file that is being replaced. The new file gets the same, and never wider ones."""

    status: os.stat_result
    posix_acl: bytes | None
    nfs_acl: bytes | None
    label: bytes | None
    we_may_read: bool

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Permissions:
        posix_acl, nfs_acl, label = (_attribute(path, n) for n in (_POSIX_ACL, _NFS_ACL, _LABEL))
        return cls(status, posix_acl, nfs_acl, label, os.access(path, os.R_OK, effective_ids=True))

    @property
    def private_mode(self) -> int:
        """With no rights for the group, the entries of an inherited ACL have no effect either."""
        return self.status.st_mode & 0o600

    def give_to(self, descriptor: int) -> None:
        """If a step is refused, as on file systems that have no modes, the file stays private."""
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, self.private_mode)
        # Most users may not change a file's owner, or give it a group that they are not in.
        for owner, group in (-1, self.status.st_gid), (self.status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, owner, group)
        with contextlib.suppress(OSError):
            self._open_up(descriptor)

    def _open_up(self, descriptor: int) -> None:
        now = os.fstat(descriptor)
        same_owner, same_group = now.st_uid == self.status.st_uid, now.st_gid == self.status.st_gid
        if self.label is not None and self.label != _attribute(descriptor, _LABEL):
            os.setxattr(descriptor, _LABEL, self.label)
        if self.nfs_acl is not None:
            # An NFS ACL sets the mode too. Its entries for the owner and the group are right only
            # if those are unchanged.
            if same_owner and same_group:
                os.setxattr(descriptor, _NFS_ACL, self.nfs_acl)
        elif self.posix_acl is not None:
            entries = list(_ENTRY.iter_unpack(self.posix_acl[_VERSION_BYTES:]))
            limits = self._limits({tag: bits for tag, bits, _ in entries}, same_owner, same_group)
            packed = (_ENTRY.pack(tag, bits & limits[tag], who) for tag, bits, who in entries)
            os.setxattr(descriptor, _POSIX_ACL, self.posix_acl[:_VERSION_BYTES] + b"".join(packed))
        else:
            # The mode's bits for the group would bring an ACL from the folder into effect.
            if _attribute(descriptor, _POSIX_ACL) is not None:
                os.removexattr(descriptor, _POSIX_ACL)
            shifts = {_OWNER: 6, _GROUP: 3, _OTHERS: 0}
            rights = {tag: self.status.st_mode >> shift & _ALL for tag, shift in shifts.items()}
            limits = self._limits(rights, same_owner, same_group)
            os.fchmod(descriptor, sum((rights[tag] & limits[tag]) << shifts[tag] for tag in rights))

    def _limits(self, rights: dict[int, int], same_owner: bool, same_group: bool) -> dict[int, int]:
        """The most that each kind of entry may allow, given what each allowed before."""
        limits = dict.fromkeys(rights, _ALL)
        if not same_owner:
            # We own the new file, and the earlier owner may now come under any other entry. The
            # mask stays, because Linux ignores an ACL whose mask is empty, even where it denies.
            limits.update(dict.fromkeys(rights.keys() - {_MASK}, rights[_OWNER]))
            limits[_OWNER] = _ALL if self.we_may_read else _ALL & ~_READ
        if not same_group:
            # The new group gets nothing, and members of the earlier one now count as others.
            limits[_GROUP] = 0
            limits[_OTHERS] &= rights[_GROUP] & rights.get(_MASK, _ALL)
        return limits


def _attribute(file: str | int, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP, errno.ENOSYS):
            return None
        raise
