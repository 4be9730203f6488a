"""`rlsys world import`: episodes from the formats in which the field keeps them.

Start at `command.import_episodes`. A reader for each format (`lerobot`, `rlds`, `videos`, `npz`) lists its recordings
as a `source.Source`, `pieces` writes each as it is decoded, and `journal` remembers which are done.
"""
