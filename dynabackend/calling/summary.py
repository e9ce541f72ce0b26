"""What the run-time side of training needs to know of a joint graph, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class JointSummary:
    """It refers to no node, so it is cached in place of the graph. Saved files hold its fields."""

    is_read: list[bool]  # for each input, whether a gradient depends on its values
    is_saved: list[bool]  # for each input, whether eager saves it
    device_types: set[str]  # of the inputs
    random_devices: list[torch.device]
    has_effects: bool  # in the forward pass
    forward_bytes: int
    tangent_types: list[tuple[torch.dtype, torch.device]]
    tangents_behind: list[int]  # for each gradient, a bit for each tangent that it depends on
