"""Copying an array to a model's device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(array: ArrayLike, device: torch.device) -> Tensor:
    """The array as a tensor there. The copy to a GPU does not wait for its queued work."""
    tensor = torch.from_numpy(np.asarray(array))
    if device.type == "cpu":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
