"""Gymnasium's usual vector wrappers, for tensors. None of their steps waits for the device."""

from simstate.wrappers.episode_statistics import RecordEpisodeStatistics
from simstate.wrappers.normalize import NormalizeObservation, NormalizeReward

__all__ = ["NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"]
