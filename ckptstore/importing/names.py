"""What a checkpoint's name tells: `epoch=3-step=400`, `weights.04-0.31`, `ep4_val_loss0.31`."""

import re
from dataclasses import dataclass
from pathlib import Path

from ckptstore import formats
from ckptstore.metrics import direction_by_name

_START = r"(?<![a-z])"
_EPOCH = re.compile(rf"(?:{_START}(?:epochs?|ep)[-_=. ]?|(?<![a-z\d])e)(\d+)", re.I)
_STEP = re.compile(rf"{_START}(?:global_?step|steps?|iter(?:ation)?s?|it)[-_=. ]?(\d+)", re.I)
_BATCH = re.compile(rf"{_START}batch[-_=. ]?(\d+)", re.I)
_TRIAL = re.compile(rf"{_START}(?:fold|seed|run|trial|split)[-_=. ]?\d+", re.I)
_DECIMAL = r"\d+\.\d+(?:e[-+]?\d+)?(?!\.?\d)"
_ASSIGNED = re.compile(rf"([a-z][\w@]*)=(-?(?:{_DECIMAL}|\d+(?:e[-+]?\d+)?|inf)|nan)", re.I)
_LABELLED = re.compile(
    rf"{_START}((?:(?:val|valid|eval|train|test)[a-z_]*?[-_]?)?(?:f1|r2|[a-z]+))[-_ ]?({_DECIMAL})",
    re.I,
)
_IGNITES_COUNTER = re.compile(r"((?:model|checkpoint|net)_\d+)_(?=\w+=)", re.I)
# Not `step1_pretraining`, which holds a whole run.
_SCORED_FOLDER = re.compile(rf"(?:epoch|step|iter)[-_=]?\d+[-_].*{_DECIMAL}", re.I)
_TRAINERS_FOLDER = re.compile(r"checkpoint-\d+")
VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval)(?![a-z])", re.I)
NUMBERED_FOLDER = re.compile(r"(?:(?:epoch|step|iter|checkpoint|ckpt|cp)[-_=]?)?\d+", re.I)


@dataclass(frozen=True)
class Name:
    home: Path
    """The folder that the checkpoints of its run share."""
    text: str
    epoch: int | None
    """As written: it may count from 0 or from 1."""
    step: int | None
    batch: int | None
    trial: str
    """Marks of a separate training, such as `fold2`."""
    metrics: dict[str, str]
    """As written, since the digits tell how much was rounded away."""
    counters: tuple[int, ...]
    """Whole numbers without a label."""
    values: tuple[str, ...]
    """Decimal numbers without a label."""


def read_name(path: Path) -> Name:
    path = path.absolute()
    text, home = path.name[: len(path.name) - len(formats.ending(path))], path.parent
    if text == "variables" == home.name:  # a SavedModel
        text, home = home.parent.name, home.parent.parent
    if not re.search(r"\d", text):
        if NUMBERED_FOLDER.fullmatch(home.name) or _SCORED_FOLDER.fullmatch(home.name):
            text, home = home.name, home.parent
        elif home.name.replace("_", "").isalpha() and _TRAINERS_FOLDER.fullmatch(home.parent.name):
            text, home = home.parent.name, home.parent.parent  # checkpoint-500/unet
    rest = _IGNITES_COUNTER.sub(r"\1|", text)

    def take(pattern: re.Pattern[str]) -> list[str]:
        nonlocal rest
        found, rest = pattern.findall(rest), pattern.sub("|", rest)
        return found

    epoch, step, batch = (next(map(int, take(p)), None) for p in (_EPOCH, _STEP, _BATCH))
    trial = " ".join(take(_TRIAL))
    metrics = {match[1]: match[2] for match in _ASSIGNED.finditer(rest)}
    rest = _ASSIGNED.sub("|", rest)
    for match in _LABELLED.finditer(rest):
        if direction_by_name(match[1].replace("val", "val_")):
            metrics[match[1].replace("-", "_")] = match[2]
            rest = rest.replace(match[0], "|")
    values = tuple(take(re.compile(_DECIMAL)))
    counters = tuple(map(int, re.findall(r"\d+", rest)))
    return Name(home.resolve(), text, epoch, step, batch, trial, metrics, counters, values)


def agrees(written: str, value: float) -> bool:
    """Whether a number in a name is `value`, rounded."""
    mantissa, _, exponent = written.lower().partition("e")
    unit = 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
    return not abs(float(written) - value) > 0.51 * unit + 1e-6 * abs(value)
