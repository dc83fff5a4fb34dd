"""examples/transcribe.py, run as a script, and openai/whisper-tiny on recorded speech."""

import os
import re
import runpy
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ds_ops

SCRIPT = Path(__file__).parent.parent / "examples" / "transcribe.py"
RATE = 16000


@pytest.fixture
def transcribe(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["transcribe.py", *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)
    ds_ops.uninstall()


@pytest.fixture
def av():
    return pytest.importorskip("av")


@pytest.fixture
def speech(tmp_path):
    """Seven seconds of the telephone call that pyannote.audio ships as its sample, in 16 bits."""
    if "DS_OPS_TEST_MODEL" in os.environ:
        pytest.skip("it downloads a recording and a checkpoint")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "pyannote.audio==4.0.7"]
    run = subprocess.run(download, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        file = wheel.extract("pyannote/audio/sample/sample.wav", tmp_path)
    with wave.open(file) as recording:
        return np.frombuffer(recording.readframes(18 * RATE), np.int16)[11 * RATE :]


def write_wave(path, samples, rate=RATE):
    """`samples` is [frames, channels]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())
    return path


@pytest.mark.slow
def test_speech_gets_the_untouched_models_words_and_times(av, speech, transcribe, tmp_path, capsys):
    transcribe(write_wave(tmp_path / "a call.wav", speech[:, None]), "--word-timestamps", "--language=en", "--report")
    printed, report = capsys.readouterr()
    assert "layers: 12" in report
    assert "ran the original" not in report
    rows = re.findall(r"(?m)^\[ *([\d.]+) - +([\d.]+)\] (.*)$", printed)
    assert len(rows) == len(printed.splitlines())
    assert "originally from Chicago" in " ".join(word for _, _, word in rows)

    if not torch.cuda.is_available():  # there the example runs in half precision, where a time may move by a frame
        untouched = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", dtype=torch.float32)
        result = untouched(speech / np.float32(2**15), return_timestamps="word", generate_kwargs={"language": "en"})
        expected = [(*chunk["timestamp"], chunk["text"].strip()) for chunk in result["chunks"]]
        assert [(float(start), float(end), word) for start, end, word in rows] == expected


def test_any_rate_and_both_channels_reach_the_model_as_one_channel_at_16_khz(av, tmp_path):
    def tones(rate):
        return np.sin(2 * np.pi * np.arange(rate)[:, None] / rate * [440, 1000]) / 2

    path = write_wave(tmp_path / "stereo.wav", tones(44100) * 2**15, 44100)
    audio = runpy.run_path(str(SCRIPT))["read_audio"](path)
    np.testing.assert_allclose(audio[100:-100], tones(RATE).mean(1)[100:-100], atol=1e-3)  # the filter's ends ring


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "cannot read .*: No such file"),
        (Path.mkdir, "cannot read .*: Is a directory"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("no sound\n" * 50), "cannot decode .* give an audio file"),
        (lambda path: write_wave(path, np.zeros((0, 1))), "holds no samples"),
    ],
    ids=["missing", "folder", "empty", "text", "no samples"],
)
def test_a_bad_file_ends_with_a_message(av, transcribe, tmp_path, make, message):
    make(tmp_path / "speech.wav")
    with pytest.raises(SystemExit, match=message):
        transcribe(tmp_path / "speech.wav")


def test_a_missing_audio_library_ends_with_the_cure(transcribe, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SystemExit, match="pip install av"):
        transcribe("speech.wav")


def test_another_kind_of_model_ends_with_a_message(av, transcribe, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"(?s)folder of a Whisper model.*'bert'"):
        transcribe(write_wave(tmp_path / "silence.wav", np.zeros((RATE, 1))), "--model", tmp_path)
