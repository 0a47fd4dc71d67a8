"""A recorder's options, and who answers for a checkpoint that it loses."""

from typing import Any, Self

from ckptstore.launch.session import Session
from ckptstore.store import Location, Store, open


class SessionHolder:
    """The first base of each framework's `Recorder`. The framework's own callback is the second."""

    def __init__(
        self,
        store: Store | Location | None = None,
        run: str | None = None,
        *,
        every: int | None = None,
        keep: str | None = None,
        save_validation: bool = False,
    ) -> None:
        self._attach(Session(open(store), run, every, keep, save_validation), owned=True)

    @classmethod
    def added_to(cls, session: Session) -> Self:
        """A recorder for `install` to slip in. The session's owner reports what is lost."""
        holder = cls.__new__(cls)
        holder._attach(session, owned=False)
        return holder

    def _attach(self, session: Session, owned: bool) -> None:
        super().__init__()
        self.session, self._owns_session = session, owned

    def _finish(self, model: Any, *, failing: bool = False) -> None:
        """Wait for the checkpoints. If an error is on its way out already, raise no other."""
        self.session.finish(model, failing=failing)
        if self._owns_session and not failing:
            self.session.close()
