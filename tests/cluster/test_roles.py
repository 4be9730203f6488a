"""The table of roles, and the types of calls to actors."""

import re
import subprocess
import sys
from pathlib import Path

from rlsys.cluster.roles import ROLES
from rlsys.config import cluster

PLANTED = """
from pathlib import Path
from rlsys.cluster.actors import LearnerActor, ReferenceActor, RolloutActor
from rlsys.cluster.work import Label
from rlsys.cluster.remote import fetched_on_arrival, remote_call
from rlsys.cluster.roles import REFERENCE, ROLLOUT, Role
from rlsys.cluster.workers import Workers
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.trajectory import GroupRecord, Request

async def calls(workers: Workers, requests: list[Request], group: GroupRecord) -> None:
    params = SamplingParams(8)
    generate = remote_call(RolloutActor.generate, requests, params=params)
    await workers.pool(ROLLOUT).produce(generate, 2, Label(""))
    remote_call(RolloutActor.generate, group, params)  # wrong: an argument's type
    remote_call(RolloutActor.generate, requests)  # wrong: an argument is missing
    remote_call(RolloutActor.generate, requests, params, greedy=True)  # wrong: no such argument
    await workers.pool(REFERENCE).produce(generate, 2, Label(""))  # wrong: another role's method

    score = remote_call(ReferenceActor.score, fetched_on_arrival(group.ref))
    _, scores = await workers.pool(REFERENCE).produce(score, 1, Label(""))
    remote_call(ReferenceActor.score, fetched_on_arrival(scores[0]))  # wrong: a reference to something else

    results = await workers.ranks.on_all(remote_call(LearnerActor.begin_saving, Path("folder"), [], True))
    results[0]["version"] + 1
    results[0]["version"] + "1"  # wrong: the result's type
    await workers.ranks.on_all(remote_call(LearnerActor.begin_saving, "folder", [], True))  # wrong: an argument's type
    await workers.ranks.on_all(score)  # wrong: another role's method

def role(actor: type[ReferenceActor]) -> None:
    Role("a", actor, lambda job: remote_call(ReferenceActor.start, job.config), lambda *_: True, "")
    Role("b", actor, lambda job: remote_call(ReferenceActor.start, job.config, 1), lambda *_: True, "")  # wrong
"""


def test_each_role_has_a_section_in_the_config():
    assert tuple(ROLES) == cluster.ROLES


def test_mypy_refuses_each_wrong_call_to_an_actor_and_no_other(tmp_path):
    (planted := tmp_path / "planted.py").write_text(PLANTED)
    modules = ("actors", "pool", "ranks", "remote", "roles", "workers")
    sources = ["rlsys/trajectory.py", *(f"rlsys/cluster/{module}.py" for module in modules)]
    # Reading only these files takes seconds, where torch's types would take minutes.
    options = ["--config-file=", "--follow-imports=skip", "--ignore-missing-imports", f"--cache-dir={tmp_path}/cache"]
    command = [sys.executable, "-m", "mypy", *options, planted, *sources]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    refused = {int(number) for number in re.findall(r"planted\.py:(\d+): error", done.stdout)}
    wrong = {number for number, line in enumerate(PLANTED.splitlines(), 1) if "# wrong" in line}
    assert refused == wrong, done.stdout + done.stderr
