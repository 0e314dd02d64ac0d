"""Scores a policy on numbered episodes, with the same numbers in a batch of any size."""
