import os
import subprocess
import sys
from pathlib import Path

from rlsys.examples import recipes


def test_a_wheel_holds_all_that_the_command_needs_in_any_folder(tmp_path, chat_model):
    install = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, *install, Path(__file__).parents[1]], check=True, capture_output=True)

    def rlsys(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, tmp_path / "site/bin/rlsys", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout

    assert [line.split()[0] for line in rlsys("recipes").splitlines()] == list(recipes())
    assert "reward answer_share  1/0" in rlsys("check", "quickstart", f"model.path={chat_model()}")
    assert "rlsys train mine/recipe.yaml" in rlsys("recipes", "guessing", "mine")
    assert "in each of up to 3 turns" in rlsys("check", "mine/recipe.yaml", f"model.path={chat_model()}")
    assert (tmp_path / "site/rlsys/reporting/page.html").exists()
