"""`init_inference` takes any `os.PathLike`, and a `config=` file as people save it."""

import inspect
import json
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed import init_inference  # by name and before `install()`, as scripts do

import ds_ops
from tests.inject.test_checkpoint import assert_same_tensors, on_meta, shards
from tests.models.twins import random_model

SETTINGS = {"dtype": "fp32", "replace_with_kernel_inject": True, "keep_module_on_host": True}
TEXT = json.dumps(SETTINGS | {"checkpoint": "café"}, indent=2, ensure_ascii=False) + "\n"


class OwnPath:
    def __init__(self, path):
        self._path = path

    def __fspath__(self):
        return self._path


@pytest.fixture(scope="module")
def trained():
    return random_model("llama")


@pytest.fixture
def description(trained, tmp_path, monkeypatch):
    """Of the weights in ./café, which is also a folder from `save_pretrained`."""
    monkeypatch.chdir(tmp_path)
    trained.save_pretrained("café")
    Path("settings.json").write_text(TEXT, encoding="utf-8")
    return shards(trained, tmp_path / "café")


CALLS = {
    "checkpoint": lambda path, files: SETTINGS | {"checkpoint": path("café")},
    "base_dir": lambda path, files: SETTINGS | {"checkpoint": files, "base_dir": path("café")},
    "a list": lambda path, files: (
        SETTINGS | {"checkpoint": {"checkpoints": [path(f"café/{name}") for name in files["checkpoints"]]}}
    ),
    "a config dict": lambda path, files: {"config": SETTINGS | {"checkpoint": path("café")}},
    "a config file": lambda path, files: {"config": path("settings.json")},
    "both that and a keyword": lambda path, files: {"config": "settings.json", "checkpoint": path("café")},
}


@pytest.mark.parametrize("path", [Path, OwnPath])
@pytest.mark.parametrize("place", CALLS)
def test_a_path_serves_wherever_a_str_does(installed, trained, description, place, path):
    engine = init_inference(on_meta(trained), **CALLS[place](path, description))
    assert_same_tensors(engine.module, trained)
    assert ds_ops.report(engine).tier == "fused"


@pytest.mark.parametrize(
    "saved",
    [TEXT.encode("utf-8-sig"), f"\n{TEXT}\n\n".replace("\n", "\r\n").encode("utf-8-sig"), TEXT.encode("utf-16")],
    ids=["BOM", "BOM, CRLF and blank lines", "UTF-16"],
)
def test_a_config_file_is_read_as_people_save_it(installed, trained, description, saved):
    Path("settings.json").write_bytes(saved)
    assert_same_tensors(init_inference(on_meta(trained), "settings.json").module, trained)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b'{"dtype": "fp32",\n}', r"is not valid JSON \(.*line"),
        (b"", "is not valid JSON"),
        (b'["fp32"]', "holds no JSON object"),
        (TEXT.encode("cp1252"), "is not UTF-8 text"),
    ],
    ids=["trailing comma", "empty", "list", "Windows-1252"],
)
def test_a_bad_config_file_is_named_with_its_fault(installed, trained, tmp_path, saved, message):
    (tmp_path / "settings.json").write_bytes(saved)
    with pytest.raises(ValueError, match=rf"settings\.json {message}"):
        init_inference(trained, config=str(tmp_path / "settings.json"))


def test_the_function_keeps_its_signature_and_uninstall_gives_it_its_own_code(trained):
    ds_ops.uninstall()
    code, signature = init_inference.__code__, inspect.signature(init_inference)
    ds_ops.install()
    ds_ops.install()
    installed = deepspeed.init_inference, inspect.signature(init_inference)
    ds_ops.uninstall()
    assert installed == (init_inference, signature) and init_inference.__code__ is code
    with pytest.raises(ValueError, match="expected string or dictionary"):
        init_inference(trained, config=Path("settings.json"), dtype=torch.float32)
