"""Stands in for Keras, so that tests of processes and signals need not import TensorFlow.

The tests install it as both `keras` and `ckptstore.keras`. tests/keras has the real ones.
"""

__version__ = "3.0"
_sessions = []


def install(session):
    _sessions.append(session)
    return _sessions.pop


class Model(dict):
    __module__ = "fake"  # or it would be read as a Keras model

    def fit(self, epochs=2, after_epoch=lambda epoch: None, finish=True, done=0):
        import numpy as np

        session = _sessions[-1] if _sessions else None
        recording = session and session.recording_for(self, resuming=done > 0, epoch=done)
        try:
            for epoch in range(done + 1, epochs + 1):
                self["w"] = np.full(1000, float(epoch))
                if recording:
                    recording.add(self, epoch=epoch, metrics={"val_loss": 1 / epoch})
                after_epoch(epoch)
        finally:
            if recording and finish:
                _sessions[-1].finish(self)
