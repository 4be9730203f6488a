"""The shipped recipes. Each is a folder with a recipe.yaml and the files that it names."""

import shutil
from pathlib import Path

from rlsys.errors import InputError
from rlsys.utils.files import new_folder


def recipes() -> dict[str, Path]:
    """Returns the path of each shipped recipe's YAML file, by the recipe's name."""
    return {file.parent.name: file for file in sorted(Path(__file__).parent.glob("*/recipe.yaml"))}


def listing() -> str:
    """Returns a line for each recipe: its name, and the first sentence of its file, which says what it is for."""
    about = {name: file.read_text(encoding="utf-8").partition("\n")[0] for name, file in recipes().items()}
    return "\n".join(f"{name:<17}{text.lstrip('# ').partition('. ')[0].rstrip('.')}." for name, text in about.items())


def open_keys(name: str) -> list[str]:
    """Returns the keys that a recipe leaves to its user, for which it has `???`."""
    from omegaconf import OmegaConf  # which `rlsys --help` should not wait for

    return sorted(OmegaConf.missing_keys(OmegaConf.load(recipes()[name])))


def copy_recipe(name: str, destination: Path) -> None:
    """Copies a recipe's files into a new folder. Raises InputError for an unknown name, or if the folder exists."""
    if name not in recipes():
        raise InputError(f"there is no recipe {name!r}; there are {', '.join(recipes())}")
    with new_folder(destination) as folder:
        for file in recipes()[name].parent.iterdir():
            if not file.name.startswith("__"):
                shutil.copyfile(file, folder / file.name)
