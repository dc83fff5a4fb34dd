"""Transcribes an audio file with Whisper, whose attention runs on ds_ops. It needs PyAV: pip install av"""

import argparse
import contextlib
import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np

SAMPLE_RATE = 16000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="WAV, FLAC, MP3, Ogg, M4A, a video, or whatever else FFmpeg reads")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--language", help="such as 'en' or 'french' (default: the model detects it)")
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--timestamps", action="store_true", help="print each segment with its seconds")
    timing.add_argument("--word-timestamps", action="store_true", help="print each word with its seconds")
    parser.add_argument("--report", action="store_true", help="then print what ran on ds_ops, to standard error")
    return parser.parse_args()


def read_audio(path: Path) -> np.ndarray:
    """The first audio track, as Whisper takes it: one channel, at 16 kHz."""
    try:
        import av
    except ImportError:
        raise ValueError("reading audio needs PyAV: pip install av") from None
    resampler, frames = av.AudioResampler("s16", "mono", SAMPLE_RATE), []
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise ValueError(f"{path} is empty")
            with av.open(file) as container:
                if not container.streams.audio:
                    raise ValueError(f"{path} has no audio track")
                for frame in container.decode(audio=0):
                    frames += resampler.resample(frame)
                frames += resampler.resample(None)
    except av.FFmpegError as error:
        raise ValueError(f"cannot decode {path} ({error.strerror}): give an audio file, such as a WAV or MP3") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if not frames:
        raise ValueError(f"{path} holds no samples")
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(np.float32) / 2**15


def load(name: str) -> tuple[Any, Any]:
    # Here, so that --help and a bad file are answered at once.
    import deepspeed
    import torch
    import transformers

    import ds_ops

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    dtype = torch.float16 if torch.cuda.is_available() else torch.float32
    try:
        if (kind := transformers.AutoConfig.from_pretrained(name).model_type) != "whisper":
            raise ValueError(f"It is a model of type {kind!r}.")
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype)
        processor = transformers.WhisperProcessor.from_pretrained(name)
    except Exception as error:  # the hub, the tokenizers and the weight formats each have errors of their own
        no_folder = name.startswith((".", "/")) and not Path(name).is_dir()
        cause = "There is no such folder." if no_folder else str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name!r}; give the name or folder of a Whisper model.\n{cause}") from None

    ds_ops.install()
    return deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True), processor


def transcribe(audio: np.ndarray, arguments: argparse.Namespace) -> list[str]:
    engine, processor = load(arguments.model)
    import transformers

    import ds_ops

    recognizer = transformers.pipeline(
        "automatic-speech-recognition",
        model=engine.module,
        tokenizer=processor.tokenizer,
        feature_extractor=processor.feature_extractor,
        device=engine.device,
    )
    # Whisper needs timestamps to find its way through more than 30 s.
    result = recognizer(
        audio,
        return_timestamps="word" if arguments.word_timestamps else True,
        generate_kwargs={"language": arguments.language} if arguments.language else {},
    )
    if arguments.report:
        print(ds_ops.report(engine), file=sys.stderr)
    if not (arguments.timestamps or arguments.word_timestamps):
        return [result["text"].strip()]
    lines = []
    for chunk in result["chunks"]:
        start, end = chunk["timestamp"]
        end = len(audio) / SAMPLE_RATE if end is None else end  # the recording stops within the segment
        lines.append(f"[{start:7.2f} - {end:7.2f}] {chunk['text'].strip()}")
    return lines


def main() -> None:
    arguments = parse_arguments()
    try:
        audio = read_audio(arguments.file)
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs there
            lines = transcribe(audio, arguments)
    except (ValueError, RuntimeError) as error:  # also a refusal, a kernel that cannot be had, or too little memory
        sys.exit(f"transcribe: {error}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
