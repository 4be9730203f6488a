"""What `rlsys submit` ships must give the same run once the originals are gone."""

import json
import shutil

import pytest

import rlsys
from rlsys.plan import make_plan
from rlsys.submission.bundle import find_shipment, pack_job
from tests import seeing, worlds


@pytest.mark.parametrize("kind", ["images", "episodes"])
def test_the_files_that_data_names_are_shipped(configure_seeing, configure_world, tmp_path, kind):
    (mine := tmp_path / "mine").mkdir()
    if kind == "images":
        config = configure_seeing("qwen2_vl", f"data.train={seeing.write_rows(mine)}")
    else:
        config = configure_world(f"data={{train: {worlds.write_episodes(mine)}, eval: {mine}}}")
    kept = find_shipment(config, [mine])
    assert kept.left["data.train"] == config.data.train and not any(mine in file.parents for file in kept.files)

    before = make_plan(config).identity
    pack_job(upload := tmp_path / "upload", config, find_shipment(config, []), {})
    shutil.rmtree(mine)
    shutil.copytree(upload / "files", json.loads((upload / "job.json").read_text())["inputs"])
    after = make_plan(rlsys.load_config(upload / "config.yaml")).identity
    assert after | {"started": None} == before | {"started": None}


def test_rows_with_a_column_of_cases_are_shipped_and_shared_tools_stay(configure, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (rows := tmp_path / "rows.json").write_text(json.dumps([{"prompt": "a", "answer": "b", "cases": [1]}]))
    tools = [f"{shared}/{name}.py:{name}" for name in "fg"]
    config = configure(f"data.train={rows}", "rewards=[{fn: exact_match}]", f"env.tools={tools}")
    pack_job(upload := tmp_path / "upload", config, find_shipment(config, [shared]), {})
    assert (upload / "files/rows.json").exists() and rlsys.load_config(upload / "config.yaml").env.tools == tools
