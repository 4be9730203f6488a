"""Prompts: reading them, and the order in which a run takes them."""
