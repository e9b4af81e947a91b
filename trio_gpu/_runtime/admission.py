"""Back-pressure on one lane: tasks wait here for a place in the queue, or for staging."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from trio.lowlevel import ParkingLot

from .pool import Account, Block

if TYPE_CHECKING:
    from .lane import Lane

# The driver blocks its caller once about 1,020 operations are pending on a hardware channel, and
# streams share channels. These bounds count such places.
#: While an executor has fewer than this, nothing needs looking at.
EASY = 448
#: A lane may have `DEEP` while its executor has fewer than `DEEP_TOTAL`, and otherwise `SHALLOW`.
DEEP = 640
DEEP_TOTAL = 800
SHALLOW = 16
TOTAL = 4096
#: A lane's share of the staging, so that a stalled lane leaves some for the others.
STAGING = 48 << 20
#: Parked tasks are woken this many a round, not all at once to fight over the same room.
TURNSTILE = 256


class Admission:
    def __init__(self, lane: Lane) -> None:
        self._lane, self._scheduler = lane, lane.scheduler
        self._staging = lane.scheduler.staging
        self.staged = Account(self._staging.account)
        self._for_room = ParkingLot()
        self._for_staging = ParkingLot()
        #: The tasks of the copy that has reserved the lane.
        self._for_own_room = ParkingLot()

    def waiting(self) -> int:
        return len(self._for_room) + len(self._for_staging) + len(self._for_own_room)

    def _full(self) -> bool:
        return self._lane.load >= (DEEP if self._scheduler.load < DEEP_TOTAL else SHALLOW)

    def _park(self, lot: ParkingLot) -> Awaitable[None]:
        self._lane.backed_up = True
        self._scheduler.attend(self._lane)
        return lot.park()

    async def admit(self, *, reserver: bool = False, for_batch: bool = False) -> None:
        """Wait until work can be queued.

        A batch needs staging too. Waiting for it here brings a crowd's tasks back together.
        """
        lane, scheduler = self._lane, self._scheduler
        while True:
            lane.check()
            if lane.load >= EASY and not self._for_room:
                lane.reap(least=EASY // 2)
            if lane.gate.closed or scheduler.load >= TOTAL:
                await scheduler.wait_for_room()
            elif self._full() or (lane.reserved and not reserver):
                await self._park(self._for_own_room if reserver else self._for_room)
            elif for_batch and self._staging_is_short():
                await self._park(self._for_staging)
            else:
                break
        lane.make_way(for_batch)

    def stage_now(self, nbytes: int) -> Block | None:
        staged = self.staged
        return None if staged.used >= STAGING else self._staging.take_now(nbytes, staged)

    def _staging_is_short(self) -> bool:
        return self.staged.used >= STAGING

    async def stage(self, nbytes: int) -> Block:
        """Take device memory first: whoever holds staging must be sure to get on."""
        while self._staging_is_short():
            await self._park(self._for_staging)
            self._lane.check()
        self.staged.used += nbytes  # so that later tasks wait here, and not in the shared line
        try:
            return await self._staging.take(self._lane, nbytes, self.staged)
        finally:
            self.staged.used -= nbytes
            if self._for_staging:
                self._scheduler.attend(self._lane)

    def step(self) -> bool:
        """Wake tasks for which there is room now. Says whether there were any."""
        lane = self._lane
        woken = []
        if self._for_room or self._for_own_room:
            if self._full():
                lane.hurry()
            else:
                lot = self._for_own_room if lane.reserved else self._for_room
                woken += lot.unpark(count=TURNSTILE)
        if self._for_staging:
            self.staged.on_release = lambda: self._scheduler.attend_from_thread(lane)
            if self._staging_is_short():
                lane.hurry()
            else:
                woken += self._for_staging.unpark(count=TURNSTILE)
        lane.backed_up = bool(self.waiting())
        return bool(woken)

    def wake_all(self) -> None:
        for lot in (self._for_room, self._for_staging, self._for_own_room):
            lot.unpark_all()
