"""`python -m ds_ops train-drafter`. What is slow to import waits until it runs."""

import argparse
import logging
import os
from dataclasses import fields

from ds_ops.commands.console import report_interruption
from ds_ops.failures import is_out_of_memory
from ds_ops.runtime.defaults import DRAFTS
from ds_ops.training import signals
from ds_ops.training.hyperparameters import DEFAULT_MINUTES, SAVE_EVERY, Settings

ABOUT = "train a GLIDE drafter for a target model; the same command resumes a run that was interrupted"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", required=True, metavar="MODEL", help="the name or folder of the model to draft for")
    add("--out", required=True, metavar="DIR", help="the drafter's folder: new, empty, or that of a run to resume")
    about = 'UTF-8 plain text, or JSON lines with "text" or "messages" (default: the target\'s own samples)'
    add("--data", metavar="FILE", help=about)

    add = parser.add_argument_group("the drafter").add_argument
    add("--layers", type=int, default=1, metavar="N", help="default: 1")
    add("--hidden-size", type=int, metavar="N", help="a multiple of 8 (default: the target's, up to 2048)")
    about = "the tokens that it can propose (default: a quarter of the target's, and at least 16384)"
    add("--vocabulary-size", type=int, metavar="N", help=about)
    add("--no-glimpse", action="store_true", help="leave out the attention to the target's cache, for comparison")

    add = parser.add_argument_group("the run").add_argument
    add("--minutes", type=float, metavar="X", help=f"how long to train (default: {DEFAULT_MINUTES:g})")
    add("--steps", type=int, metavar="N", help="how many steps to train, in place of --minutes")
    add("--batch-size", type=int, metavar="N", help="sequences in a step (default: 16 on a GPU, 2 on a CPU)")
    add("--sequence-length", type=int, metavar="N", help="tokens in each (default: 512 on a GPU, 256 on a CPU)")
    add("--learning-rate", type=float, metavar="X", help="at its peak (default: 0.05 / sqrt(hidden size))")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    add("--save-every", type=float, default=SAVE_EVERY, metavar="SECONDS", help=f"default: {SAVE_EVERY:g}")


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status, or raises ValueError for a mistake."""
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    if not arguments.save_every >= 0:
        raise ValueError(f"--save-every must be 0 or more, not {arguments.save_every}")
    if not arguments.out:
        raise ValueError("--out is empty: give a folder")
    try:
        with signals.handled_by(signals.stop):
            _train(settings, arguments)
    except KeyboardInterrupt as stopped:
        return report_interruption(stopped)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(
            "out of memory: lower --batch-size, --sequence-length or --hidden-size, with a new --out"
        ) from error
    return 0


def _train(settings: Settings, arguments: argparse.Namespace) -> None:
    # Not even a signal may break into these imports: some of them swallow exceptions, and others are left half done.
    with signals.deferred():
        import transformers

        from ds_ops.training.run import train

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()  # one for each save would tear ours
    try:
        glimpses = {os.path.expanduser(arguments.out): not arguments.no_glimpse}
        (result,) = train(settings, glimpses, device=arguments.device, save_every=arguments.save_every)
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
    print(f"The drafter in {arguments.out} is trained. On {result.tokens} held-out tokens:")
    print(f"  acceptance rate  {result.agreement:.1%} of its best tokens are the target's")
    print(f"  tokens a pass    {result.tokens_per_pass:.2f}, with {DRAFTS} drafted")
