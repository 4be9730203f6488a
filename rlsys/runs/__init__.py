"""The run folder: what it holds, and when a run may resume in it."""
