"""The manual's examples load and run, and what its text names exists."""

import json
import re
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import rlsys
from rlsys import cli
from tests import tiny
from tests.manual.pages import (
    PAGES,
    README,
    ROOT,
    anchor_of,
    blocks,
    code_spans,
    page_name,
    pages_with,
    prose,
    write_files,
)
from tests.released import surface

TUTORIAL = ROOT / "docs/tutorial.md"  # which has a test of its own
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
MAKE_TARGETS = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
OTHER_PROGRAMS = {"cd", "docker", "export", "git", "kubectl", "ray", "sbatch", "source"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder of a reader, who has a clone and the README's job."""
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    write_files(README, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture(scope="module")
def public():
    """The public surface as it is now, without the defaults."""
    return {fact.partition(" = ")[0] for fact in surface.facts()}


def job_of(block):
    """The settings of a YAML block. One that is no file is a part of the README's job."""
    settings = yaml.safe_load(block.text)
    if block.file_name:
        return settings
    return OmegaConf.to_container(OmegaConf.merge(yaml.safe_load(blocks(README, "yaml")[0].text), settings))


def check_make(words):
    for target in (word for word in words if "=" not in word):
        assert target in MAKE_TARGETS, f"the Makefile has no target {target}"


def check_pip(words):
    for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
        assert set(extras.split(",")) <= set(EXTRAS)


def check_python(words):
    if words[0] == "-m":
        assert find_spec(words[1]), f"there is no module {words[1]}"
    else:
        assert Path(words[0]).exists()


def check_rlsys(words, trained):
    """Parses a command and loads its config. `trained` has, by run folder, the jobs of the page's earlier commands."""
    arguments, later_overrides = cli._parser().parse_known_args(words)
    if "config" in arguments:
        source, earlier_overrides = trained.get(Path(arguments.config).absolute(), (arguments.config, []))
        overrides = [*earlier_overrides, *arguments.overrides, *later_overrides]
        config = rlsys.load_config(source, overrides)
        trained[Path(config.run.dir, "config.yaml")] = (source, overrides)
        return
    assert not later_overrides
    if arguments.command == "recipes":
        assert cli.main(words) == 0


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_no_block_escapes_by_another_name_for_its_language(page):
    known = {"json", "python", "sh", "yaml", "text", ""}  # the last two are not checked
    assert {block.language for block in blocks(page)} <= known


@pytest.mark.parametrize("page", pages_with("yaml"), ids=page_name)
def test_configs_load(page, folder, monkeypatch):
    for name in re.findall(r"oc\.env:(\w+)", page.read_text()):
        monkeypatch.setenv(name, "from-the-environment")
    for block in blocks(page, "yaml"):
        rlsys.load_config(job_of(block))


@pytest.mark.parametrize("page", pages_with("json"), ids=page_name)
def test_json_is_valid(page):
    for block in blocks(page, "json"):
        # A line that is indented continues the object before it.
        for text in re.split(r"\n(?=\S)", block.text):
            assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize("page", pages_with("sh"), ids=page_name)
def test_commands_parse(page, folder):
    write_files(page, folder)
    trained = {}
    for block in blocks(page, "sh"):
        for program, *words in block.commands:
            if program == "rlsys":
                check_rlsys(words, trained)
            elif program == "make":
                check_make(words)
            elif program == "pip":
                check_pip(words)
            elif program in ("python", "python3"):
                check_python(words)
            else:
                assert program in OTHER_PROGRAMS or (ROOT / program).is_file()


@pytest.mark.parametrize("page", [page for page in pages_with("python") if page != TUTORIAL], ids=page_name)
def test_python_runs_and_its_functions_serve_the_pages_jobs(page, folder, chat_model):
    for block in blocks(page, "python"):
        exec(block.text, {})

    write_files(page, folder)
    row = json.loads(blocks(README, "json")[0].text)
    tiny.write_rows(folder / "train.jsonl", [row | {"number": "3"}])
    for file_name in filter(None, (block.file_name for block in blocks(page, "python"))):
        jobs = [job_of(block) for block in blocks(page, "yaml") if f'"{file_name}:' in block.text]
        assert jobs, f"no config uses {file_name}"
        for job in jobs:
            rlsys.check(rlsys.load_config(job, [f"model.path={chat_model()}"]))


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in map(anchor_of, headings), path


def test_the_readme_lists_every_page():
    table = README.read_text().partition("## Manual")[2]
    assert {ROOT / path for path in re.findall(r"\]\((.*?)\)", table)} == set(PAGES) - {README}


# The changelog names what is gone, and the page for those who migrate names the keys of other trainers.
@pytest.mark.parametrize("page", [p for p in PAGES if p.name not in ("CHANGELOG.md", "migrating.md")], ids=page_name)
def test_the_text_names_only_keys_and_commands_that_exist(page, public):
    keys = {fact.split()[1] for fact in public if fact.startswith("key ")}
    sections = {key.partition(".")[0] for key in keys}
    for span in code_spans(page):
        program, *words = span.split()
        key = re.match(r"(\w+)\.[a-z_.\d]+(?=$|[:=])", span)
        if key and key[1] in sections and not key[0].endswith((".csv", ".json", ".py")):
            assert any(f"{known}.".startswith(f"{key[0]}.") for known in keys), span
        elif program == "make":
            check_make(words)
        elif program == "rlsys" and words:
            command = "$ rlsys" if words[0].startswith("-") else f"$ rlsys {words[0]}"
            facts = [fact for fact in public if fact.startswith(f"{command} ")]
            assert facts, span
            assert set(re.findall(r"--[\w-]+", span)) <= {"--help", *(fact.split()[-1] for fact in facts)}, span


def test_the_manual_names_all_that_is_public(public):
    """Config keys are left to the page that is generated from them, and most options to `--help`."""
    names = set()
    for first, *others in map(str.split, public):
        if first == "$":
            names.add(" ".join(word for word in others if re.fullmatch("[a-z]+", word)))
        elif first in ("advantage", "preset", "recipe", "reward", "surrogate"):
            names.add(others[0].removesuffix(":"))
        elif first.startswith("rlsys.objectives."):
            names.add(first.split(".")[2])
        elif first.startswith("rlsys."):
            names.add(first.split(".")[1])
    code = "\n".join(text for page in PAGES for text in (*code_spans(page), *(block.text for block in blocks(page))))
    assert {name for name in names if not re.search(rf"\b{re.escape(name)}\b", code)} == set()
