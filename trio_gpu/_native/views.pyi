from typing import Any, final

import numpy.typing as npt

@final
class HostView:
    @property
    def array(self) -> npt.NDArray[Any]: ...
    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def pack_into(self, address: int) -> None:
        """Copy the array to packed memory."""
    def unpack(self, address: int) -> None:
        """Copy packed memory into the array."""

def host_view(
    array: npt.NDArray[Any], fields: tuple[tuple[int, int], ...] = (), fortran: bool = False
) -> HostView: ...
