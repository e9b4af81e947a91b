from typing import final

from .._backends.records import LaunchConfig
from .._compilers.plan import LaunchPlan

@final
class Config:
    def as_tuple(self) -> LaunchConfig: ...
    def cannot_run(self, plan: LaunchPlan, reason: object) -> ValueError: ...
