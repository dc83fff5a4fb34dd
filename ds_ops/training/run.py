"""A training run, from its settings to its checkpoints."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_ops.loading import pretrained
from ds_ops.training import checksums, signals
from ds_ops.training.acceptance import Acceptance, Judge
from ds_ops.training.corpus import Corpus, FileCorpus, Rows, tokenize
from ds_ops.training.documents import Document, read_documents
from ds_ops.training.drafter import drafter_config, new_drafter
from ds_ops.training.folder import RunFolder, claim
from ds_ops.training.hyperparameters import SAVE_EVERY, Settings
from ds_ops.training.learner import Learner
from ds_ops.training.samples import SampleCorpus
from ds_ops.training.steps import take_steps
from ds_ops.training.target import Target, load_target
from ds_ops.training.vocabulary import head_size, likeliest_tokens

# By device: the default batch size and sequence length, and the most rows that are held out.
_SIZES = {"cuda": (16, 512, 128), "cpu": (2, 256, 16)}
_FIRST_ROWS = 8  # from which a new drafter takes the scales of the target's states


def train(
    settings: Settings,
    glimpses: Mapping[str | os.PathLike[str], bool],
    *,
    device: str | None = None,
    save_every: float = SAVE_EVERY,
) -> list[Acceptance]:
    """Trains or resumes a drafter in each folder of `glimpses`, which says whether that one has the glimpse.

    They share the text and the target's pass over it, and a limit in minutes is for all of them together.
    """
    place = _device(device)
    documents = None if settings.data is None else read_documents(settings.data)
    identity = _identity(settings, documents)
    with ExitStack() as stack:
        stack.enter_context(signals.handled_by(signals.stop))
        stack.enter_context(torch.enable_grad())
        folders = {
            stack.enter_context(claim(Path(path), identity | {"no_glimpse": None if glimpse else True})): glimpse
            for path, glimpse in glimpses.items()
        }
        if unfinished := {folder: glimpse for folder, glimpse in folders.items() if folder.acceptance is None}:
            target = load_target(settings.target, place)
            _bind_target(folders, settings.target, target)
            head_rows = head_size(target, settings.vocabulary_size)
            _train(target, _corpus(target, settings, documents), head_rows, unfinished, settings, save_every)
        elif any(folder.target_checksum for folder in folders):
            _bind_target(folders, settings.target, None)
        return [folder.acceptance for folder in folders if folder.acceptance]


def _device(name: str | None) -> torch.device:
    if name not in (None, *_SIZES):
        raise ValueError(f"--device must be cpu or cuda, not {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, and torch sees no GPU: leave it out")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def _identity(settings: Settings, documents: list[Document] | None) -> dict[str, Any]:
    """The settings, with the text in place of its file's name, which may change."""
    identity = asdict(settings)
    if Path(settings.target).is_dir():
        identity["target"] = str(Path(settings.target).resolve())
    if documents is not None:
        identity["data"] = f"text with the checksum {checksums.of_text(documents)}"
    return identity


def _bind_target(folders: Iterable[RunFolder], name: str, target: Target | None) -> None:
    """Raises if a folder's run was started on other weights than the target has now."""
    dtype = pretrained.usual_dtype(pretrained.config(name), on_gpu=True)  # on a CPU too, since --device may change
    checksum = checksums.of_weights(pretrained.model(name, dtype) if target is None else target.model, dtype)
    for folder in folders:
        if folder.has_state and folder.target_checksum is None:
            print(f"{folder.path} has no checksum of the target, which is taken to be unchanged.", file=sys.stderr)
        folder.bind_target(checksum)


def _corpus(target: Target, settings: Settings, documents: list[Document] | None) -> Corpus:
    batch_size, length, held_out = _SIZES[target.device.type]
    batch_size, context = settings.batch_size or batch_size, target.decoder.keeps.context
    length = settings.sequence_length or min(length, context or length)
    if context and length > context:
        raise ValueError(f"--sequence-length is {length}, and the target's context is {context}: lower it")
    if documents is None:
        print("Sampling the target for held-out text.", file=sys.stderr)
        return SampleCorpus(target, length, batch_size, held_out, settings.seed, settings.steps)
    ids, start = tokenize(documents, target, str(settings.data))
    if settings.sequence_length and len(ids) < 2 * length:
        raise ValueError(
            f"{settings.data} holds {len(ids)} tokens, too few for a sequence to train on and one to hold out: "
            f"give more text, or a --sequence-length of {len(ids) // 2} at most"
        )
    return FileCorpus(target, ids, start, min(length, len(ids) // 2), batch_size, held_out, settings.seed)


def _train(
    target: Target,
    corpus: Corpus,
    head_rows: int | None,
    folders: dict[RunFolder, bool],
    settings: Settings,
    save_every: float,
) -> None:
    judge = Judge(target, corpus.held_out)
    vocabulary = cache(lambda: None if head_rows is None else likeliest_tokens(target, corpus.survey(), head_rows))
    learners = [_learner(target, corpus.held_out, vocabulary, *each, settings) for each in folders.items()]
    try:
        take_steps(target, corpus, judge, learners, save_every)
        results = [judge(learner.drafter) for learner in learners]
    except KeyboardInterrupt:
        with signals.deferred():
            for learner in learners:
                learner.save()
        raise
    with signals.deferred():
        for learner, result in zip(learners, results, strict=True):
            learner.finish(result)


def _learner(
    target: Target,
    rows: Rows,
    new_vocabulary: Callable[[], Tensor | None],
    folder: RunFolder,
    glimpse: bool,
    settings: Settings,
) -> Learner:
    """A run that resumes keeps its head's tokens. One that an earlier release started has a whole head."""
    state = folder.state()
    vocabulary = new_vocabulary() if state is None else state["weights"].get("draft_vocabulary")
    config = drafter_config(
        target, settings, rows.ids.shape[1], glimpse, None if vocabulary is None else len(vocabulary)
    )
    drafter, paces = new_drafter(config, vocabulary, target, rows.take(slice(_FIRST_ROWS)), settings.seed)
    with signals.deferred():
        learner = Learner(drafter, paces, target, folder, state, settings)
    if learner.step:
        print(f"Resuming {folder.path} from step {learner.step}.", file=sys.stderr)
    return learner
