"""PyTorch: tensors on a device, a DataLoader's dataset, and ranks that keep in step."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("aiodata.integrations.torch needs torch: pip install torch") from error

from aiodata.integrations.torch.dataset import TorchDataset
from aiodata.integrations.torch.gathering import gather_checkpoints
from aiodata.integrations.torch.stepping import Lockstep, SyncLockstep, lockstep
from aiodata.integrations.torch.tensors import to_torch

__all__ = ["Lockstep", "SyncLockstep", "TorchDataset", "gather_checkpoints", "lockstep", "to_torch"]
