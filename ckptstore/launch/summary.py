"""What is said once a recorded command has ended."""

from ckptstore.runs import Run
from ckptstore.tables import cell


def nothing_recorded(location: str) -> str:
    return f"""nothing was recorded: no Keras, Lightning or Hugging Face Trainer training was seen.
To record a loop of your own, add these lines to it:

    import ckptstore

    with ckptstore.open({location!r}).record("NAME") as run:
        for epoch in range(1, epochs + 1):
            ...
            run.add(model, epoch=epoch, metrics={{"val_loss": val_loss}})

Python started with -I, -E or -S cannot be hooked. There, add a callback:

    from ckptstore.keras import Recorder  # or ckptstore.lightning, ckptstore.transformers

    model.fit(..., callbacks=[Recorder({location!r})])"""


def describe(run: Run) -> str:
    row = run.row()
    count = f"{row['checkpoints']} checkpoint{'s' * (row['checkpoints'] != 1)}"
    best = f"; the best is epoch {row['best_epoch']}, {row['metric']} {cell(row['best'])}"
    return f"run {run.name!r} has {count}{best if row['metric'] else ''}."


def next_step(run: Run) -> str:
    strategy = "cs" if run.history.can_rank else "swa"  # which needs nothing to rank by
    return f"Next: `ckpt ls`, or `ckpt ensemble --strategy {strategy}`."
