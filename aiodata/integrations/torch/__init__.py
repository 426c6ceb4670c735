"""PyTorch: tensors on a device, a DataLoader's dataset, and ranks that keep in step."""

# ruff: noqa: E402
from aiodata.errors import import_extra as _import_extra

_import_extra("torch", __name__)

from aiodata.integrations.torch.dataset import TorchDataset
from aiodata.integrations.torch.ranks import Lockstep, SyncLockstep, gather_checkpoints, lockstep
from aiodata.integrations.torch.tensors import to_torch

__all__ = ["Lockstep", "SyncLockstep", "TorchDataset", "gather_checkpoints", "lockstep", "to_torch"]
