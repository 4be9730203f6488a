"""Reads the manual: its pages, their fenced blocks, and the commands in those."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file_name(self):
        """The file that the block is, if its first line is a comment such as `# job.yaml`."""
        named = re.match(r"# ([\w.-]+\.(?:py|yaml))\n", self.text)
        return named[1] if named else None

    @property
    def commands(self):
        """The words of each command in a shell block."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page, language=None):
    found = [Block(*fence) for fence in _FENCE.findall(page.read_text())]
    return [block for block in found if language in (None, block.language)]


def examples(place, language):
    """The blocks of a language under one heading, which is named as in a link: `runs.md#stopping-early`."""
    page, _, anchor = place.partition("#")
    found = []
    heading = None
    for match in re.finditer(rf"{_FENCE.pattern}|^#+ ([^\n]*)", (ROOT / "docs" / page).read_text(), _FENCE.flags):
        if match[3]:
            heading = anchor_of(match[3])
        elif heading == anchor and match[1] == language:
            found.append(Block(match[1], match[2]))
    assert found, f"{place} has no {language} block"
    return found


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def prose(page):
    """The page without its fenced blocks."""
    return _FENCE.sub("", page.read_text())


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def write_files(page, folder):
    """Writes the blocks that are files, as a reader would."""
    for block in blocks(page):
        if block.file_name:
            (folder / block.file_name).write_text(block.text)


def page_name(page):
    return page.name
