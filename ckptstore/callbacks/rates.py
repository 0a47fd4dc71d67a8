"""The learning rate that a checkpoint carries, and restarts that those rates would not show."""

from ckptstore.recording import Recording

_RESTART = 1.5  # a rate that fell up to a checkpoint and then jumps by this factor starts a cycle


class Rates:
    """Cycles of one epoch all start at the same rate, so only their ends tell that they restart."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.first: float | None = None
        """The rate at the start of the steps that lead to the next checkpoint."""
        self.is_due = True
        """Whether `begin` is yet to be called. Reading a rate may wait for a device."""
        self._fallen_to: float | None = None

    def begin(self, rate: float | None) -> None:
        """Call at the first step after a checkpoint."""
        if self._fallen_to is not None and (rate or 0) > _RESTART * self._fallen_to:
            self._recording.new_cycle()
        self.first, self.is_due, self._fallen_to = rate, False, None

    def end(self, rate: float | None) -> None:
        """Call after a checkpoint that may end a cycle, with the rate of its last step."""
        fell = rate is not None and self.first is not None and rate < self.first
        self.first, self.is_due, self._fallen_to = None, True, rate if fell else None
