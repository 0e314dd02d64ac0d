"""A training script's flags."""

import argparse
from pathlib import Path

from simstate.console.flags import add_assignments, add_compute, add_options, add_traceback
from simstate.train.run import BATCH, Settings

CHECKPOINT_EVERY = 50
VIDEO_STEPS = 300
PLAY_SEED_OFFSET = 1_000_000


def make_parser(defaults: Settings) -> argparse.ArgumentParser:
    """A flag that is left out is `None`, so that a checkpoint or a task's defaults can fill it."""
    parser = argparse.ArgumentParser(
        description="Trains a policy. One seed gives the same weights, to the bit.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--task", metavar="ID", help="a task of `simstate list`, or module:Id for your own")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--num-envs", type=int, metavar="N", help="in each process; default: tuned for the task")
    add("--iterations", type=int, metavar="K", help="in all; default: tuned for the task")
    add("--out", type=Path, metavar="DIR", help="the run's folder")
    add_compute(parser)
    add_options(parser)
    names = ", ".join(name for name in defaults if name not in BATCH)
    add_assignments(parser, "--set", "settings", f"one of {names}")
    add("--threads", type=int, metavar="T", help="torch's, on which a CPU's bits depend")
    add("--checkpoint-every", type=int, metavar="C", help=f"default: {CHECKPOINT_EVERY} iterations")
    add("--overwrite", action="store_true", help="replace the run that is in DIR")
    add_traceback(parser)

    mode = parser.add_argument_group("modes").add_mutually_exclusive_group().add_argument
    mode("--resume", action="store_true", help="go on from DIR's checkpoint, with its options")
    mode("--check", action="store_true", help="train twice and compare; exit 1 if they differ")
    mode("--play", action="store_true", help="evaluate and film DIR's policy on new episodes")

    add = parser.add_argument_group("options of --play").add_argument
    add("--play-seed", type=int, metavar="S", help=f"default: the run's + {PLAY_SEED_OFFSET:,}")
    add("--video-steps", type=int, metavar="K", help=f"0 for no video; default: {VIDEO_STEPS}")
    add("--video-envs", type=int, metavar="N", help="film the first N envs; default: 1")
    return parser
