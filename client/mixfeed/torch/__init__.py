"""mixfeed for PyTorch. Only the names in `__all__` are public."""

from mixfeed.torch.loader import TorchLoader
from mixfeed.torch.tensors import to_tensors

__all__ = ["TorchLoader", "to_tensors"]
