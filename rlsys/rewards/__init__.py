"""Rewards: the built-in ones, and calling users' functions."""
