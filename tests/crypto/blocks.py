"""Seeing each block that is taken from a pool. `Block` is compiled, so its makers are wrapped."""

from trio_gpu._core.blocks import Block
from trio_gpu._core.pool import Pool
from trio_gpu._runtime.allocator import Allocator
from trio_gpu._runtime.requests import Request
from trio_gpu._runtime.staging import Staging


def note_blocks(monkeypatch, note):
    """`note` is called with its span."""

    def noting(make):
        def made(*args):
            if (taken := make(*args)) is not None:
                note(taken.span if type(taken) is Block else taken)
            return taken

        return made

    def granting(request, granted, grant=Request.grant):
        if type(granted) is Block:
            note(granted.span)
        grant(request, granted)

    for owner, name in (Allocator, "take_nowait"), (Staging, "take_tiny"), (Pool, "take_clean"):
        monkeypatch.setattr(owner, name, noting(getattr(owner, name)))
    monkeypatch.setattr(Request, "grant", granting)
