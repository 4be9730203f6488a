import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def defaults():
    """The page's column of defaults, by section and key."""
    page = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_config_page.py"))["page"]()
    found = {}
    for section in page.split("\n## ")[1:]:
        name, *lines = section.splitlines()
        rows = [line.split(" | ") for line in lines if line.startswith("| `")]
        found |= {f"{name}.{key.split('`')[1]}": default for key, default, *_ in rows}
    return found


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("algorithm.reference.beta", "`0.04` for `grpo`, `ppo`; `1.0` for `distill`; else `0.0`"),
        ("algorithm.clip_low", "`0.2`; `0.0003` for `gspo`"),
        ("algorithm.value_clip", "`null`; `0.2` for `ppo`"),
        ("algorithm.gae_lambda", "`1.0`"),
        ("cluster.ROLE.workers", "`1`; `2` for `reward`"),
        ("eval.beams", "`1`; `4` for a world model"),
        ("world.recent", "the model's, else `6`"),
    ],
)
def test_the_config_page_shows_the_default_that_a_job_gets(defaults, key, expected):
    assert defaults[key] == expected
