"""Which checkpoints to keep: a pure function of their metadata."""

import re
from collections import defaultdict
from dataclasses import dataclass

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError
from ckptstore.history import History
from ckptstore.notices import collected

_EXAMPLE = "Write rules like best=5,last=2,every=10."


@dataclass(frozen=True)
class Rules:
    """A checkpoint stays if any rule keeps it."""

    best: int = 0
    last: int = 0
    every: int = 0
    lks: int = 0
    """Keep the best and the checkpoints before it, this many in all."""

    def reasons(self, history: History, *, growing: bool = False) -> dict[Checkpoint, list[str]]:
        """Why each kept checkpoint is kept. `growing` says that more will follow."""
        chosen: list[tuple[str, History | list[Checkpoint]]] = []
        with collected():  # fewer than k is no news here
            if self.best:
                # Scores on different validation data do not compare, so each keeps its own best.
                stages = [part for part in history.by_validation() if part.can_rank]
                chosen += [("best", part.best(self.best)) for part in stages or [history]]
            if self.last:
                chosen.append(("last", history.last(self.last)))
            if self.every:
                chosen.append(("every", self._periodic(history)))
            if self.lks:
                # Strategies count all checkpoints or only validated ones, so keep both ways.
                best = history.best()[0]
                for pool in (history, history.where(lambda c: history.metric in c.metrics)):
                    chosen.append(("lks", pool[: pool.index(best) + 1].last(self.lks)))
                    if growing and self.lks > 1:  # the next checkpoint may be the best
                        chosen.append(("lks", pool.last(self.lks - 1)))
        reasons: dict[Checkpoint, list[str]] = defaultdict(list)
        for reason, checkpoints in chosen:
            for checkpoint in checkpoints:
                if reason not in reasons[checkpoint]:
                    reasons[checkpoint].append(reason)
        return dict(reasons)

    def _periodic(self, history: History) -> list[Checkpoint]:
        ends = {c.sequence if c.epoch is None else c.epoch: c for c in history if not c.tag}
        return [checkpoint for number, checkpoint in ends.items() if number % self.every == 0]


def parse_rules(text: str) -> Rules:
    """Read `best=5,last=2,every=10`. A best rule also keeps what lks needs, by default."""
    counts: dict[str, int] = {}
    for rule in str(text).split(","):
        match = re.fullmatch(r"\s*(best|last|every|lks)\s*=\s*([0-9]{1,9})\s*", rule.lower())
        if not match:
            raise CkptError(
                f"{rule.strip()!r} is not a rule: each is best, last, every or lks, with a whole "
                f"number that is not negative. {_EXAMPLE}"
            )
        if match[1] in counts:
            raise CkptError(f"the rule {match[1]} is given twice. {_EXAMPLE}")
        counts[match[1]] = int(match[2])
    if not any(counts.values()):
        raise CkptError(f"{text!r} keeps nothing. To remove a whole run, use `ckpt prune --all`.")
    if counts.get("best"):
        counts.setdefault("lks", max(5, counts["best"]))
    return Rules(**counts)
