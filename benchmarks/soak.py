"""2,000 tiny steps on a cluster of three nodes, with 20 random kills: is every prompt trained once, in flat memory?

With `--streaming`, the job streams an agent's episodes, and the driver is killed too: is each episode played once?
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil
import yaml

from rlsys.cluster.local.embedded import ENVIRONMENT
from rlsys.data.order import PromptOrder
from rlsys.runs.logs import EVENTS, SAMPLES, Logs
from tests import ledger, nodes, tiny

ROWS, PROMPTS, GROUP = 1000, 4, 4
TARGETS = ("rollout 0", "reference 0", "reward 0", "learner 0", "node")
STREAMING_TARGETS = ("rollout 0", "environment 0", "learner 0", "driver", "node")
ENDS_EPISODES = ("environment 0", "driver", "node")
OFFSET = 4


def write_job(folder, steps, address, streaming):
    rows = [row | {"id": index} for index, row in enumerate(tiny.task_rows(20) * (ROWS // 20))]
    job = {
        "run": {"dir": str(folder / "run"), "steps": steps, "checkpoint_every": 20},
        "model": {"path": str(tiny.write_model(folder / "model", intermediate_size=512))},
        "data": {"train": tiny.write_rows(folder / "rows.jsonl", rows), "prompts_per_step": PROMPTS},
        "rewards": [{"fn": f"{Path(tiny.__file__).with_name('tasks.py')}:echo"}],
        "rollout": {"group_size": GROUP, "max_new_tokens": 4},
        "optimizer": {"lr": 0.001},
        "sync": {"offset": 1},
        "cluster": {"address": address, "reward": {"workers": 1}, "learner": {"resources": {"spot": 1}}},
    }
    if streaming:
        env = {"agent": f"{ledger.__file__}:agent", "args": {"folder": str(folder), "longest": 1}}
        job |= {"rewards": [], "env": env, "sync": {"streaming": True, "offset": OFFSET}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def strike(cluster, target):
    if target == "node":
        cluster.kill("spot")
        cluster.add("spot")
    else:
        os.kill(nodes.until(lambda: cluster.actors().get(target))["pid"], signal.SIGKILL)


def stored_bytes(cluster):
    return sum(map(float, re.findall(r"^ray_object_store_used_memory\{.*\} (\S+)$", cluster.metrics(), re.M)))


def soak(cluster, folder, steps, kills, rng, streaming):
    """Returns (step, the driver's bytes, the stores' bytes) about every 20 steps, and each kill's time and target."""
    targets = STREAMING_TARGETS if streaming else TARGETS
    plan = sorted((rng.randrange(20, steps - 40), targets[n % len(targets)]) for n in range(kills))
    command = [sys.executable, "-m", "rlsys", "train", write_job(folder, steps, cluster.address, streaming)]
    env = os.environ | ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}

    def start():
        with (folder / "log").open("a") as log:
            return subprocess.Popen(command, env=env, stdout=log, stderr=log)

    driver = start()
    memory, strikes, furthest, struck = [], [], 0, -3
    try:
        while driver.poll() is None:
            time.sleep(0.5)
            furthest = max([furthest, *map(int, re.findall(r"^step +(\d+)", (folder / "log").read_text(), re.M))])
            if (memory[-1][0] if memory else 0) + 20 <= furthest < steps - 20:
                memory.append((furthest, psutil.Process(driver.pid).memory_info().rss, stored_bytes(cluster)))
            if plan and furthest >= max(plan[0][0], struck + 3):
                print(f"step {(struck := furthest)}: killing {plan[0][1]}", flush=True)
                target = plan.pop(0)[1]
                strikes.append((time.time(), target))
                if target == "driver":
                    driver.kill()
                    driver.wait()
                    driver = start()
                else:
                    strike(cluster, target)
    finally:
        driver.kill()
    if driver.returncode or plan:
        sys.exit(f"status {driver.returncode}, with {len(plan)} kills left:\n{(folder / 'log').read_text()[-3000:]}")
    return memory, strikes


def losses_by_target(end_times, strikes):
    """Returns by the target of the nearest kill, for each lost episode, the seconds from that kill to its end."""
    losses = {}
    for ended in sorted(end_times):
        when, target = min(strikes, key=lambda strike: abs(strike[0] - ended))
        losses.setdefault(target, []).append(round(ended - when, 3))
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--steps", 2000), ("--kills", 20), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--streaming", action="store_true")
    arguments, began = parser.parse_args(), time.monotonic()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder, nodes.cluster() as cluster:
        cluster.add("steady")
        cluster.add("spot")
        rng = random.Random(arguments.seed)
        memory, strikes = soak(cluster, Path(folder), arguments.steps, arguments.kills, rng, arguments.streaming)
        samples, events = (Logs(Path(folder, "run")).read(log) for log in (SAMPLES, EVENTS))
        played = ledger.end_times(folder) if arguments.streaming else {}
    order, places = PromptOrder(ROWS, PROMPTS, 0), [(b, s) for b in range(arguments.steps) for s in range(PROMPTS)]
    expected = [(batch + 1, order.index(batch, slot)) for batch, slot in places for _ in range(GROUP)]
    trained = [(row["step"], row["prompt_id"]) for row in samples]
    checks, counts = {"every prompt once, in order": trained == expected}, {}
    if arguments.streaming:
        checks = {
            "every prompt once": Counter(row for _, row in trained) == Counter(row for _, row in expected),
            "no episode trained twice": ledger.logged(samples) <= Counter(played.keys()),
            "no token too old": all(row["step"] - 1 - row["version"] <= OFFSET for row in samples),
        }
        # The agent notes an episode just before it returns, so a kill can fall between that and the journal.
        lost = [played[episode] for episode in played.keys() - ledger.logged(samples).keys()]
        losses = losses_by_target(lost, strikes)
        checks["an episode is lost only in the moment in which its process is"] = all(
            target in ENDS_EPISODES and min(seconds) > -0.5 for target, seconds in losses.items()
        )
        counts = {"episodes trained": len(samples), "finished, and not trained": losses}
    fifths = [memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5] for n in range(5)]
    result = {
        **checks,
        **counts,
        "restarts": sum(event["event"] == "restart" for event in events),
        "driver MB, median of each fifth": [round(median(row[1] for row in own) / 1e6, 1) for own in fifths],
        "object stores MB, most in each fifth": [round(max(row[2] for row in own) / 1e6, 1) for own in fifths],
        "minutes": round((time.monotonic() - began) / 60, 1),
    }
    print(json.dumps(result, indent=2))
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
