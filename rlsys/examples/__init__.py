"""The shipped recipes. Each is a folder with a recipe.yaml and the files that it names."""

from pathlib import Path


def recipes() -> dict[str, Path]:
    return {file.parent.name: file for file in sorted(Path(__file__).parent.glob("*/recipe.yaml"))}
