"""Run Trio code from an asyncio program. trio_gpu's own calls need none of this."""

from .._asyncio.portal import Portal, open_portal

__all__ = ["Portal", "open_portal"]
