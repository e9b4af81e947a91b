"""Giving a new file the permissions of the one that it replaces, and never wider ones."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from typing import NamedTuple

_POSIX_ACL, _NFS_ACL, _LABEL = "system.posix_acl_access", "system.nfs4_acl", "security.selinux"
#: A POSIX ACL is a version number, and then entries: a tag, the rights, and a user or a group.
_VERSION_BYTES, _ENTRY = 4, struct.Struct("<HHI")
_OWNER, _GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x10, 0x20
_READ, _ALL = 0o4, 0o7


class Permissions(NamedTuple):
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
        # Few may give a file away, or to a group that they are not in.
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
            # It sets the mode too. Its entries for the owner and the group suit no others.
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
