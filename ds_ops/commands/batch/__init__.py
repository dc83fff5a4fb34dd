"""`python -m ds_ops batch`. What is slow to import waits until there is a prompt to answer."""

import argparse
import os
from typing import Any

from ds_ops.batching.adapters import read_adapter_flags
from ds_ops.batching.speculation.settings import read_drafting_flags
from ds_ops.commands import options
from ds_ops.commands.batch.checksums import RunChecksums
from ds_ops.commands.batch.input_file import FORMATS, InputFile, open_input
from ds_ops.commands.batch.output_file import OutputFile, open_output
from ds_ops.commands.console import importing_deepspeed, report_interruption, say
from ds_ops.failures import POOL_CURE, failures_explained

ABOUT = "answer a file of prompts with continuous batching; the same command resumes a run that was interrupted"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'A JSON line has "prompt" or "messages", and may have "id" and the fields of ds_ops.Sampling, which go before '
        "the options. The exit status is 1 if any prompt failed."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name or folder")
    add("--input", required=True, metavar="FILE", help="a prompt on each line, as UTF-8 text or JSON; - reads stdin")
    add("--output", required=True, metavar="FILE", help="gets a JSON line for each prompt: new, or of a run to resume")
    add("--format", choices=FORMATS, help="default: jsonl if the input is named so or has a line that begins with {")
    options.add_answer_options(parser)
    options.add_pool_options(parser)
    options.add_adapter_option(parser, 'for the lines that have "adapter": NAME')
    options.add_sampling_options(parser)
    options.add_speculation_options(parser)


def run(arguments: argparse.Namespace) -> int:
    defaults = options.given_sampling(arguments) | {"max_new_tokens": arguments.max_new_tokens}
    read_drafting_flags(arguments)
    if all(map(os.path.exists, files := (arguments.input, arguments.output))) and os.path.samefile(*files):
        raise ValueError(f"--output {arguments.output} is the input itself: give another file")
    settings = defaults | {name: vars(arguments)[name] for name in ("seed", "dtype", "no_chat_template")}
    # Only if given, so that the output of a release without them can be resumed.
    settings |= {name: value for name in ("weights", "cache") if (value := vars(arguments)[name])}
    if folders := read_adapter_flags(arguments.adapter):
        settings["adapters"] = {name: RunChecksums.of(folder, {}).model for name, folder in folders.items()}
    try:
        with (
            open_input(arguments.input, arguments.format) as prompts,
            open_output(arguments.output, RunChecksums.of(arguments.model, settings)) as output,
        ):
            output.resume(prompts)
            if output.records == len(prompts):
                say(f"{arguments.output} is complete: it has all {len(prompts):,} results.")
            else:
                _answer_the_rest(arguments, defaults, prompts, output)
    except KeyboardInterrupt as stopped:
        return report_interruption(stopped)
    if output.failures:
        raise ValueError(
            f"{output.failures:,} of {len(prompts):,} prompts failed, and each has an error record in "
            f"{arguments.output}. The first is on {output.first_failure}"
        )
    return 0


def _answer_the_rest(
    arguments: argparse.Namespace, defaults: dict[str, Any], prompts: InputFile, output: OutputFile
) -> None:
    if output.records:
        say(f"Resuming: {arguments.output} has {output.records:,} of {len(prompts):,} results.")
    with importing_deepspeed():
        from ds_ops.commands.batch.answers import answer_the_rest
    with failures_explained(POOL_CURE):
        answer_the_rest(arguments, defaults, prompts, output)
