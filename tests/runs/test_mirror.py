"""`run.mirror`, on an S3 server and on a plain folder."""

import json
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest

from rlsys import InputError, RunError
from rlsys.config.loading import to_yaml
from rlsys.config.secrets import texts_to_hide
from rlsys.config.sweeps import load_sweep
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS
from rlsys.runs.mirror import Mirror, mirroring
from tests import s3
from tests.runs.test_folder import contents, opened, save


@pytest.fixture(scope="module")
def s3_options():
    with s3.server() as options:
        yield options


@pytest.fixture(params=["s3", "folder"])
def config(request, configure, tmp_path):
    if request.param == "folder":
        return configure(f"run.mirror={tmp_path}/elsewhere/run")
    options = json.dumps(request.getfixturevalue("s3_options"))
    return configure(f"run.mirror=s3://runs/{uuid.uuid4().hex}", f"run.mirror_options={options}")


def save_and_mirror(config, *steps, events=None):
    folder = RunFolder(config.run.dir)
    with opened(config):
        for step in steps:
            with mirroring(config.run, folder, lambda *event: events.append(event)) as uploader:
                save(folder, step)
                uploader.send(step)
    return folder


def test_a_lost_folder_comes_back_as_it_was_at_the_newest_checkpoint(config):
    folder = save_and_mirror(config, 1, 2)
    folder.best.mkdir()
    (folder.best / "model.safetensors").write_text("best")
    save_and_mirror(config, 3)
    expected = {path: content for path, content in contents(folder).items() if "step-000002" not in path.parts}
    assert [snapshot.step for snapshot in Mirror(config.run).snapshots()] == [2, 3]
    assert not any(b"test-s3-secret" in content for content in expected.values())
    shutil.rmtree(folder.path)
    assert Mirror(config.run).check(folder).endswith("at step 3, from which training resumes")
    assert Mirror(config.run).restore(folder) == 3 and contents(folder) == expected
    with opened(config) as checkpoint:
        assert checkpoint.step == 3 and len(folder.logs.read(METRICS)) == 3


def test_an_upload_that_is_cut_short_loses_nothing_and_is_cleared_away(config, monkeypatch):
    folder = save_and_mirror(config, 1)
    files, root = fsspec.url_to_fs(config.run.mirror, **config.run.mirror_options)
    files.pipe_file(f"{root}/notes.txt", b"Mine.")
    put_file = files.put_file

    def failing(source, address):
        if address.endswith("weights"):
            raise ConnectionError("the line is down")
        put_file(source, address)

    events = []
    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "__init__", with_files(Mirror.__init__, failing))
        with pytest.raises(RunError, match=r"step 2 is saved in .*, but not mirrored: .*the line is down"):
            save_and_mirror(config, 2, events=events)
    files.invalidate_cache()
    assert [kind for kind, _ in events] == ["mirror"] and len(files.glob(f"{root}/step-*")) == 2
    assert Mirror(config.run).restore(RunFolder(folder.path.with_name("other"))) == 1
    save_and_mirror(config, 3)
    files.invalidate_cache()
    assert [Path(address).name[:11] for address in files.glob(f"{root}/*")] == [
        "notes.txt",
        "step-000001",
        "step-000003",
    ]


def with_files(init, put_file):
    class Files:
        def __init__(self, files):
            self.files = files
            self.put_file = put_file

        def __getattr__(self, name):
            return getattr(self.files, name)

    def patched(mirror, run):
        init(mirror, run)
        mirror._files = Files(mirror._files)

    return patched


def test_it_is_never_written_by_another_run_or_by_an_older_copy(config):
    folder = save_and_mirror(config, 1)
    older = RunFolder(shutil.copytree(folder.path, folder.path.with_name("older")))
    save_and_mirror(config, 2)
    with pytest.raises(InputError, match="is at step 2, ahead of"):
        Mirror(config.run).check(older)
    older._update_record(identity={"started": "2020-01-01T00:00:00"})
    with pytest.raises(InputError, match="holds another run"):
        Mirror(config.run).check(older)


def test_a_run_that_began_beside_another_does_not_write_into_its_mirror(config):
    folder = save_and_mirror(config, 1)
    folder._update_record(identity={"started": "2020-01-01T00:00:00"})
    with pytest.raises(InputError, match="holds another run"):
        Mirror(config.run).upload(folder, 2)
    assert [snapshot.step for snapshot in Mirror(config.run).snapshots()] == [1]


def test_a_damaged_snapshot_is_not_restored_and_the_error_leads_to_the_one_before(config):
    folder = save_and_mirror(config, 1, 2)
    shutil.rmtree(folder.path)
    files, _ = fsspec.url_to_fs(config.run.mirror, **config.run.mirror_options)
    files.pipe_file(f"{Mirror(config.run).snapshots()[-1].address}/checkpoints/step-000002/weights", b"1235")
    with pytest.raises(InputError, match="not as it was written; to resume from step 1, delete ") as raised:
        Mirror(config.run).restore(folder)
    files.rm_file(str(raised.value).rpartition("delete ")[2])
    assert Mirror(config.run).restore(folder) == 1


def test_a_login_in_the_address_is_a_secret(configure):
    config = configure("run.mirror=sftp://me:swordfish-1@127.0.0.1/runs/a")
    assert "swordfish" not in to_yaml(config) and "swordfish-1" in texts_to_hide(config)


def test_a_fork_does_not_take_its_parents_mirror_for_its_own(config, tmp_path):
    save_and_mirror(config, 1)
    child = RunFolder(tmp_path / "child")
    mirror = Mirror(replace(config.run, dir=str(child.path), from_=config.run.dir))
    for use in (mirror.check, mirror.restore):
        with pytest.raises(InputError, match=r"holds run\.from itself"):
            use(child)
    assert not child.path.exists()


def test_a_restore_keeps_to_an_empty_run_folder(config, tmp_path):
    save_and_mirror(config, 1)
    (mine := tmp_path / "mine").mkdir()
    (mine / "config.yaml").write_text("Mine.")
    with pytest.raises(InputError, match="is not empty"):
        Mirror(config.run).restore(RunFolder(mine))
    files, root = fsspec.url_to_fs(config.run.mirror, **config.run.mirror_options)
    (listing,) = files.glob(f"{root}/*/mirror.json")
    files.pipe_file(listing, files.cat_file(listing).replace(b'"run.json"', b'"../run.json"'))
    with pytest.raises(InputError, match="outside a run folder"):
        Mirror(config.run).restore(RunFolder(tmp_path / "new"))
    assert not (tmp_path / "new").exists()


def test_an_address_that_cannot_be_used_is_named(configure, s3_options, tmp_path):
    def check(address, *overrides):
        config = configure(f"run.mirror={address}", *overrides)
        Mirror(config.run).check(RunFolder(config.run.dir))

    with pytest.raises(InputError, match=r"run.mirror: cannot .* s3://rusn/a: .*bucket does not exist"):
        check("s3://rusn/a", f"run.mirror_options={json.dumps(s3_options)}")
    for address, cause in {"s4://runs": "not known", "backup": "absolute", tmp_path / "run/copy": "lost with"}.items():
        with pytest.raises(InputError, match=f"run.mirror: .*{cause}"):
            check(address)


def test_each_run_of_a_sweep_has_its_own(configure):
    sweep = load_sweep(lambda chosen: configure("run.mirror=s3://runs/a/", *chosen), ["run.seed=1,2"])
    assert [config.run.mirror for config in sweep.configs] == ["s3://runs/a/run.seed=1", "s3://runs/a/run.seed=2"]
