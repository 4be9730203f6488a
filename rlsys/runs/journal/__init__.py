"""`journal/` in a run folder: the work that has been done since the last checkpoint, so that a crash costs none."""
