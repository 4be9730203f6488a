"""Listing a user's folder: the files that they put there, without what their tools left behind."""

import os
from collections import deque
from fnmatch import fnmatchcase
from pathlib import Path

# Patterns for names of files and folders, in lower case.
_LITTER = (
    ".*",  # hidden: .Trashes, .ipynb_checkpoints, .git, .DS_Store, ._photo.jpg
    "~$*",  # Office's lock files
    "__pycache__",
    "lost+found",
    # macOS
    "__macosx",
    "icon\r",
    "network trash folder",
    "temporary items",
    # Windows
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
    # Synology, QNAP and NetApp servers
    "@eadir",
    "@__thumb",
    "@recycle",
    "@recently-snapshot",
    "#recycle",
    "#snapshot",
    "~snapshot",
)


def users_files(folder: Path) -> list[Path]:
    """The files in `folder` and below it, sorted, without litter. Every path starts with `folder`.

    Links are followed. A file that several paths lead to is listed once, by the path with the fewest links.
    A link that leads nowhere is listed like a file, so that whoever needs it reports it as missing.
    Raises ValueError if a folder cannot be read.
    """
    files = []
    # A link to a folder that holds `folder` is a loop, and must not bring in its neighbours.
    visited = set(folder.resolve().parents)
    pending = deque([folder])
    while pending:
        path = pending.popleft()
        target = Path(os.path.realpath(path))  # Path.resolve raises on a link to itself
        if target in visited:
            continue
        visited.add(target)
        if path != folder and not path.is_dir():
            files.append(path)
            continue
        entries = _entries(path)
        # Links wait at the back, so that a file's real path is met before a link to it.
        pending.extendleft(entry for entry in entries if not entry.is_symlink())
        pending.extend(entry for entry in entries if entry.is_symlink())
    return sorted(files)


def _entries(folder: Path) -> list[Path]:
    """What lies directly in `folder`, sorted, without litter."""
    try:
        return sorted(entry for entry in folder.iterdir() if not _is_litter(entry.name))
    except OSError as error:
        raise ValueError(f"cannot read the folder {folder}: {error.strerror}") from None


def _is_litter(name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in _LITTER)
