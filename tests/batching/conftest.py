"""Lets a CPU take the padded shapes of a GPU's graphs."""

import pytest
import torch

from ds_ops.ops import cache_checks
from ds_ops.runtime import capturing, graphs


@pytest.fixture
def replays(device, monkeypatch):
    """A list that gains the shape of each graph that is replayed. On a CPU a stand-in graph calls the pass again."""
    shapes, capture, graph_rows = [], graphs.capture, capturing.graph_rows

    class Counted:
        is_alive = True

        def __init__(self, body, device, group, beside):
            self.shape = body.args[0]
            self.graph = capture(body, device, group, beside and beside.graph) if device.type == "cuda" else None
            self.run = self.graph.replay if self.graph else body

        def replay(self):
            shapes.append(self.shape)
            return self.run()

    monkeypatch.setattr(graphs, "capture", Counted)
    if device.type != "cuda":
        monkeypatch.setattr(capturing, "graph_rows", lambda sequences, _: graph_rows(sequences, torch.device("cuda")))
        monkeypatch.setattr(capturing, "graph_obstacle", lambda _: None)
        # On a CPU the check can see the dummies, and refuses them.
        monkeypatch.setattr(cache_checks, "check_cached", lambda *_: None)
        # A dummy row holds NaN, which oneDNN's bfloat16 product on a CPU with AMX lets into the row before it.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    return shapes
