"""What the run-time side of training needs to know of a joint graph, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from dynabackend.autodiff.traced import estimated_numel, tensors_of

if TYPE_CHECKING:  # a warm start has no joint graph, and imports no partitioner
    from dynabackend.autodiff.joint import Joint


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

    @staticmethod
    def of(joint: Joint) -> JointSummary:
        from dynabackend.autodiff.joint import ancestors, has_effect, is_random, is_size

        draws = [node for node in joint.forward if is_random(node)]
        read = ancestors([*joint.needed, *draws], lambda node: not is_size(node))
        values = (tensor for node in joint.forward for tensor in tensors_of(node))
        tangents = (tangent.meta["val"] for tangent in joint.tangents)
        return JointSummary(
            is_read=[primal in read for primal in joint.primals],
            is_saved=[primal in joint.saved_by_eager for primal in joint.primals],
            device_types={t.device.type for node in joint.primals for t in tensors_of(node)},
            random_devices=list({t.device for node in draws for t in tensors_of(node)}),
            has_effects=any(map(has_effect, joint.forward)),
            forward_bytes=sum(estimated_numel(t) * t.dtype.itemsize for t in values),
            tangent_types=[(tangent.dtype, tangent.device) for tangent in tangents],
            tangents_behind=[joint.tangents_behind.get(node, 0) for node in joint.gradients],
        )
