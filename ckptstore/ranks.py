"""Which process records, of several that train one model and so hold the same weights."""

import os
import sys


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    # Alone, RANK may be anybody's variable.
    name = "RANK" if "WORLD_SIZE" in os.environ else "HOROVOD_RANK"
    return os.environ.get(name, "") in ("", "0")
