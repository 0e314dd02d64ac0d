"""The command line of a training script: its options, folder, checkpoints, check and play."""

from simstate.train.command import main
from simstate.train.run import Run

__all__ = ["Run", "main"]
