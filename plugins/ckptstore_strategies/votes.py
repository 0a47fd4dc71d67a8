"""Strategies that combine the predictions of chosen checkpoints."""

from ckptstore import History, Holdout, NotApplicableError, Vote, notice, strategy


def ce(history: History, *, k: int = 5) -> Vote:
    """Vote with the k best checkpoints.

    p = (p₁ + … + pₖ) / k. The checkpoint ensemble of Chen, Lundberg and Lee, 2017.
    """
    return Vote(history.best(k))


def rie(
    runs: list[History], holdout: Holdout | None = None, *, each: str = "best", k: int | None = None
) -> Vote:
    """Vote with one model from each run.

    p = (p₁ + … + pᵣ) / r over r runs. The model is the run's best checkpoint, or what the
    strategy named by --each, with -k, makes of the run. The random-initialisation ensemble of
    Chen, Lundberg and Lee, 2017.
    """
    if len(runs) == 1:
        notice("rie votes across runs and found one. Train more, or name them with --run.")
    if each == "best" and k is None:
        return Vote(run.best()[0] for run in runs)
    within, options = strategy(each), {} if k is None else {"k": k}
    return Vote(within(run, holdout, **options) for run in runs)


def snapshot(history: History, *, k: int = 5) -> Vote:
    """Vote with the best checkpoint of each of the last k cycles.

    A cycle with no metric gives its last checkpoint, unless its training diverged. Snapshot
    ensembles: Huang et al., 2017.
    """
    cycles = [cycle for cycle in history.by_cycle() if cycle.can_rank or not cycle[-1].diverged]
    if not cycles:
        raise NotApplicableError("training diverged in every cycle, so there is none to vote.")
    if len(cycles) < k:
        notice(f"asked for {k} cycles and found {len(cycles)}; using those.")
    picks = [(cycle.best() if cycle.can_rank else cycle.last())[0] for cycle in cycles]
    return Vote(History(picks).last(min(k, len(picks))))


def boost(history: History) -> Vote:
    """Vote with each boosting round's snapshot, weighted by its β.

    p = Σ βᵢ pᵢ / Σ βᵢ, for a run trained by ckptstore.keras.snapshot_boost. A round's snapshot
    is its best checkpoint by validation accuracy. After Zhang et al., 2020.
    """
    rounds = History(history, "val_accuracy").where(lambda c: "boost_beta" in c.metrics).by_cycle()
    if not rounds:
        raise NotApplicableError(
            "this run has no boosting rounds. Train with ckptstore.keras.snapshot_boost."
        )
    snapshots = [checkpoints.best()[0] for checkpoints in rounds]
    betas = [checkpoint.metrics["boost_beta"] for checkpoint in snapshots]
    if not any(betas):
        notice("every round has β = 0, so they vote equally.")
    return Vote(snapshots, betas if any(betas) else None)
