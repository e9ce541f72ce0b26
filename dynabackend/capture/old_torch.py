"""Mends in Dynamo's graph what only older releases of torch trace wrongly."""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch import fx

from dynabackend.graph.traced import calls_in

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_BAD_CLASS = "Class values must be non-negative and smaller than num_classes."


def mend_for_old_torch(module: fx.GraphModule) -> None:
    for node in calls_in(module) if torch.__version__ < "2.14" else ():
        graph, given = node.graph, dict(enumerate(node.args)) | dict(node.kwargs)
        if node.target is F.one_hot and given.get(1, given.get("num_classes", -1)) != -1:
            classes, count = node.all_input_nodes[0], given.get(1, given.get("num_classes"))
            with graph.inserting_before(node):  # tracing drops this check
                bounds = (operator.ge, 0), (operator.lt, count)
                tests = [graph.call_function(test, (classes, bound)) for test, bound in bounds]
                inside = graph.call_method("all", (graph.call_function(operator.and_, (*tests,)),))
                graph.call_function(torch.ops.aten._assert_async.msg, (inside, _BAD_CLASS))
        elif node.target in _DROPOUTS and given.get(2, given.get("training")) is False:
            node.replace_all_uses_with(node.all_input_nodes[0])  # tracing would copy it
