"""Grading for the built-in reward `math`."""

from rlsys.rewards.maths.grading import is_gradable, is_right

__all__ = ["is_gradable", "is_right"]
