"""Recording scripts that know nothing of ckptstore: `ckpt record` and `store.autorecord()`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptstore.errors import CkptError
from ckptstore.launch.hooks import Hooks
from ckptstore.launch.session import Session
from ckptstore.launch.summary import nothing_recorded
from ckptstore.launch.watcher import Watcher
from ckptstore.notices import notice
from ckptstore.store import Store


@contextmanager
def autorecord(
    store: Store,
    run: str | None = None,
    *,
    every: int | None = None,
    keep: str | None = None,
    save_validation: bool = False,
) -> Iterator[Session]:
    """Record all Keras, Lightning and Trainer training in the block. Raises if any was lost."""
    session = Session(store, run, every, keep, save_validation)
    hooks = Hooks(session)
    watcher = Watcher(hooks.install)
    started = Session.spells_started
    try:
        watcher.start()
        yield session
    except BaseException:
        try:
            session.close()
        except CkptError as error:  # the block's own exception comes first
            notice(str(error))
        raise
    finally:
        watcher.stop()
        hooks.remove()
    session.close()
    if Session.spells_started == started:
        notice(nothing_recorded(store.location))
