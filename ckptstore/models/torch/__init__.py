"""The adapter for torch modules, Lightning's and Hugging Face's among them."""

from ckptstore.models.torch.capturing import capture
from ckptstore.models.torch.loading import load_into
from ckptstore.models.torch.running import runner

__all__ = ["capture", "load_into", "runner"]
