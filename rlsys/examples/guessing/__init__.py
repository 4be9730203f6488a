"""The recipe `guessing`."""
