"""The server's benchmark, with a tiny model on the CPU in place of the GPU, since a run there is dear."""

import json
import sys

import pytest
import torch
import transformers

from tests.server.servers import PATIENCE, running

pytestmark = pytest.mark.slow


def run_on_the_cpu():
    from benchmarks import runs, serve_rows, server, server_rig, server_rows, timing, traces

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    tiny = transformers.Qwen3Config(vocab_size=10240, num_hidden_layers=1, head_dim=16, **shape)
    traces.MODELS.update(dict.fromkeys(traces.MODELS, tiny))
    server_rig.random_model = lambda name, _: traces.random_model(name, "cpu")
    serve_rows.WARM_UP_REQUESTS, server_rows.ARRIVING_SECONDS = 4, 0.3
    server_rows.MIXED, server_rows.LONERS = traces.Trace(16, (10, 40), (10, 40)), traces.Trace(3, 20, 2)
    server_rows.ARRIVAL, server_rows.SOAK = traces.Trace(1, 20, 8), server_rows.SOAK._replace(count=60, output=3)
    timing.hardware_limits = lambda: {"read_tb_per_s": 0, "matmul_tflop_per_s": 0}
    torch.cuda.synchronize, torch.cuda.get_device_name = lambda: None, lambda: "a CPU"
    runs.begin = lambda parser: parser.parse_args([], runs.argparse.Namespace(out=runs.Path(sys.argv[1]), commit="c"))
    server.main()


def test_every_row_is_measured_and_the_plot_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    command = [sys.executable, "-c", f"import {__name__}; {__name__}.run_on_the_cpu()", tmp_path]
    with running(command, tmp_path / "log", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu") as process:
        assert process.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    parts = json.loads((tmp_path / "server.json").read_text())["parts"]
    figures = {row["label"]: row["value"] for row in parts["serving figures"]}
    assert figures["qwen3-0.6b, pages in use after 60 requests"] == 0
    assert sum("against the Batcher alone" in label or "an idle server adds" in label for label in figures) == 4
    assert len(parts["server latency"]) == 5 and (tmp_path / "server-latency.png").stat().st_size
