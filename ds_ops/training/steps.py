"""The steps of a run, with its progress bar and its periodic checkpoints."""

import sys
import time

from tqdm import tqdm

from ds_ops.training import signals
from ds_ops.training.acceptance import Judge
from ds_ops.training.corpus import Corpus
from ds_ops.training.learner import Learner
from ds_ops.training.target import Target

_JUDGEMENTS = 4  # in a run, the last at its end


def take_steps(target: Target, corpus: Corpus, judge: Judge, learners: list[Learner], save_every: float) -> None:
    """Until the run is over. A signal stops it between two changes of the weights."""
    # A kill between two saves leaves one drafter ahead. It waits for the other.
    last = min(learners, key=lambda learner: learner.step)
    rotation, judged, figures = target.rotation(corpus.held_out.ids.shape[1]), int(last.progress * _JUDGEMENTS), ""
    if last.progress < 1:  # the pool is filled before the clock starts, so that resuming costs the run no time
        corpus.examples(last.step)
    saved = time.monotonic()
    start = saved - last.seconds
    form = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    interval = 0.1 if sys.stderr.isatty() else 10  # seconds; a log should stay short
    with tqdm(total=1, initial=min(last.progress, 1), bar_format=form, mininterval=interval, smoothing=0) as bar:
        while last.progress < 1:
            due = [learner for learner in learners if learner.step == last.step]
            examples = corpus.examples(last.step)
            for learner in due:
                learner.backward(examples, rotation)
            with signals.deferred():
                now = time.monotonic()
                for learner in due:
                    learner.update(now - start)
                if now - saved >= save_every:
                    for learner in learners:
                        learner.save()
                    saved = time.monotonic()
            if judged < int(last.progress * _JUDGEMENTS) < _JUDGEMENTS:
                for learner in learners:
                    learner.check_finite()
                judged = int(last.progress * _JUDGEMENTS)
                figures = f", held out at step {last.step}: " + " | ".join(
                    str(judge(learner.drafter)) for learner in learners
                )
            bar.set_postfix_str(f"step {last.step}{figures}", refresh=False)
            bar.update(min(last.progress, 1) - bar.n)
