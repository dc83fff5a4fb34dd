"""`python -m ds_ops run`. A call that names its script first goes straight to `ds_ops.script`, before torch loads."""

import argparse

from ds_ops import script

ABOUT = "run a Python script as it is, with ds_ops.install(ops=True) in effect"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Under a launcher: deepspeed --module ds_ops run SCRIPT ARGS, or torchrun -m ds_ops run SCRIPT ARGS. "
        "The exit status is the script's."
    )
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    rest = parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="all go to the script")
    rest.required = False  # argparse would name them among the missing arguments


def run(arguments: argparse.Namespace) -> int:
    return script.run([arguments.script, *arguments.arguments])
