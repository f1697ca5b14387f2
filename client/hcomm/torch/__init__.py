"""Importing this registers "hcomm" as a backend of `torch.distributed`. docs/torch.md is its manual."""

import torch.distributed

from hcomm.torch import _group

__all__: list[str] = []

torch.distributed.Backend.register_backend(_group.BACKEND_NAME, _group.create, extended_api=True, devices=["cpu"])
