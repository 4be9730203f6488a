"""Proposing candidates: the rollout worker, its proposers and its engine."""
