import torch
from torch.utils._pytree import tree_map, tree_structure

from dynabackend.standalone import compiled
from tests.support import assert_same, twin


class Checked:
    """A graph compiled in strict mode, whose every call is compared with the graph's own."""

    def __init__(self, gm):
        self.gm = gm.module() if isinstance(gm, torch.export.ExportedProgram) else gm
        self.compilations = []
        self.run = compiled.CompiledGraph(gm, {"strict": True}, self.compilations.append)

    def __call__(self, *args, **kwargs):
        ours, theirs = tree_map(twin, (args, kwargs)), tree_map(twin, (args, kwargs))
        actual = self.run(*ours[0], **ours[1])
        with torch.no_grad():
            expected = self.gm(*theirs[0], **theirs[1])
        assert tree_structure(actual) == tree_structure(expected)
        assert_same(actual, expected)
        assert_same(ours, theirs)
        assert self.compilations[-1].plan.launches
        return self.run.variant_count
