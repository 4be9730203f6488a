"""What a release has promised: programs keep working, and what users have stored opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rlsys
from rlsys.cli import main
from rlsys.cluster.connection import connect
from rlsys.cluster.roles import ROLLOUT
from rlsys.config.run import RunConfig
from rlsys.kinds.world.episodes import read_manifest
from rlsys.kinds.world.importing.journal import open_journal
from rlsys.runs.folder import RunFolder
from rlsys.runs.journal.records import recover_records
from rlsys.runs.mirror import Mirror
from rlsys.runs.status import RunStatus
from rlsys.training.plan import make_plan
from rlsys.utils import formats
from tests.end_to_end import read_log
from tests.released import store, surface

STORED = sorted(file.parent for file in Path(__file__).parent.glob("*/following.json"))
FILES = {"RUN": "run", "CHECKPOINT": "checkpoint", "WORLD": "world", "INTERLEAVED": "interleaved", "CODEC": "codec"}


@pytest.fixture(scope="module")
def cluster(shared_ray):
    with connect(None):
        yield


def drawing_as_0_1(kind):
    """Returns a rollout actor with that release's random numbers, so that its next steps can be compared."""

    class Bits:
        def __init__(self, stream):
            self._stream = stream

        def random(self, factors, dtype):
            drawn = self._stream.random(factors, dtype)
            return drawn if factors == 1 else 1 - drawn  # a low number meant the bit 1

    class Actor(ROLLOUT.actor):
        def start(self, config, *more):
            from rlsys.rollout.engines.torch import generation

            def streams(seed, width, turn):
                if kind == "interleaved":
                    return [Bits(np.random.default_rng([seed, member])) for member in range(width)]
                rows = [np.random.default_rng(seed) for _ in range(width)]
                for member, row in enumerate(rows):
                    row.random(member * config.rollout.max_new_tokens, np.float32)  # those of the rows before it
                return rows

            generation.random_streams = streams
            return super().start(config, *more)

    return Actor


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    assert not surface.released() - surface.facts()
    assert not surface.facts() - surface.released(), "if these are meant to last: python -m tests.released.surface"


def test_every_version_of_every_format_is_stored_here(tmp_path):
    versions = {name.removesuffix("_FORMAT"): n for name, n in vars(formats).items() if name.endswith("_FORMAT")}
    del versions["CACHE"]  # which is made again
    for version in range(1, versions.pop("STATUS") + 1):
        status = RunStatus.parse(Path(__file__).with_name(f"status-{version}.json").read_bytes(), Path())
        assert (status.state, status.step, status.workers["learner"]) == ("stalled", 3, [1, 1])
    for version in range(1, versions.pop("IMPORT") + 1):
        folder = shutil.copytree(Path(__file__).with_name(f"import-{version}"), tmp_path / str(version))
        with open_journal(folder, {"source": "/videos", "size": (4, 4)}) as journal:
            assert [piece.frames for entry in journal.imported.values() for piece in entry.pieces] == [3, 3]
        assert sorted(case.split for case in read_manifest(folder)) == ["eval", "train"]
    for version in range(1, versions.pop("JOURNAL") + 1):
        folder = shutil.copytree(Path(__file__).with_name(f"journal-{version}"), tmp_path / f"journal-{version}")
        assert [recover_records(file)[1] for file in folder.iterdir()] == [True, True]
    for version in range(1, versions.pop("MIRROR") + 1):
        restored = RunFolder(tmp_path / f"mirror-{version}")
        run = RunConfig(dir=str(restored.path), mirror=str(Path(__file__).with_name(f"mirror-{version}")))
        assert Mirror(run).restore(restored) == 2
        assert restored.checkpoints.open(2).step == 2 and len(read_log(restored.path)) == 3
    for name, newest in versions.items():
        files = [file for folder in STORED for file in folder.rglob(f"{FILES[name]}.json")]
        assert {json.loads(file.read_text())["format_version"] for file in files} == set(range(1, newest + 1))


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_has_a_status_and_may_be_forked(stored, tmp_path, capsys):
    store.move(folder := shutil.copytree(stored, tmp_path / "stored"), store.HOME, folder)
    assert main(["status", str(folder)]) == 0
    assert [line.split()[1:3] for line in capsys.readouterr().out.splitlines()[1:6]] == [["finished", "2/2"]] * 5
    for kind in store.KINDS:
        child = [f"run={{dir: {tmp_path}/child, from: {folder / kind}, steps: 4}}", "optimizer.lr=0.5"]
        assert make_plan(rlsys.load_config(folder / kind / "config.yaml", child)).parent.step == 2


@pytest.mark.ray
@pytest.mark.parametrize("kind", store.KINDS)
@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_is_reported_exported_evaluated_and_resumed(stored, kind, tmp_path, cluster, monkeypatch):
    if stored.name == "0.1":
        monkeypatch.setattr(ROLLOUT, "actor", drawing_as_0_1(kind))
    store.move(folder := shutil.copytree(stored, tmp_path / "stored"), store.HOME, folder)
    run, before = folder / kind, read_log(stored / kind)
    assert main(["report", str(run)]) == 0

    rlsys.export(run, tmp_path / "exported")
    files = list((run / "model").rglob("*.safetensors"))
    assert files
    for file in files:
        exported = load_file(tmp_path / "exported" / file.relative_to(run / "model"))
        torch.testing.assert_close(exported, load_file(file), rtol=0, atol=0)

    alone = [f"model.path={run}/model", f"run.dir={tmp_path}/none"]
    measured = rlsys.evaluate(rlsys.load_config(run / "config.yaml", alone))
    expected = {key: value for key, value in before[-1].items() if key.startswith("eval/")}
    assert {key: measured[key] for key in expected} == pytest.approx(expected, rel=1e-3)

    # The second further step depends on the optimiser's state, and off policy on an older version of the weights.
    rows = rlsys.train(rlsys.load_config(run / "config.yaml", ["run.steps=4"])).metrics
    assert read_log(run)[:3] == before
    for log in ("metrics", "samples", "eval_samples", "searches"):
        assert all(old.keys() <= read_log(run, log)[-1].keys() for old in read_log(stored / kind, log)[-1:])
    for row, expected in zip(rows[3:], json.loads((stored / "following.json").read_text())[kind], strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=2e-3)
