from .spans import Recording


class Timeline:
    def __init__(self) -> None:
        self._recording = Recording()
