"""`rlsys train --sweep`: the runs one after another, and then their comparison."""

from contextlib import nullcontext

from rlsys import api
from rlsys.cluster.local.embedded import embedded_ray, is_embedded
from rlsys.config.sweeps import Sweep
from rlsys.errors import InputError, RunError
from rlsys.reporting.comparison import show_comparison
from rlsys.reporting.page import write_report
from rlsys.reporting.terminal import Terminal
from rlsys.runs.folder import REPORT, RunFolder
from rlsys.runs.forks import with_one_parent_step
from rlsys.utils.signals import Stopped, StopRequest


def check_sweep(sweep: Sweep) -> None:
    """Checks each run as `rlsys check` does."""
    for number, config in enumerate(sweep.configs, 1):
        Terminal().say(f"Run {number} of {len(sweep.configs)}: {config.run.name}")
        api.check(config)


def train_sweep(sweep: Sweep) -> None:
    """Trains or resumes each run. One that fails does not keep the others from running, and is raised at the end."""
    terminal = Terminal()
    stop = StopRequest()
    failures: dict[str, Exception] = {}
    with embedded_ray() if is_embedded(sweep.configs[0].cluster.address) else nullcontext():
        for number, config in enumerate(with_one_parent_step(sweep.configs, sweep.folder), 1):
            if stop.number is not None:  # during the last step of the run before
                raise Stopped(stop.number, "Stopped between two runs. The same command resumes.")
            terminal.say(f"Run {number} of {len(sweep.configs)}: {config.run.name}")
            stop.training = False
            try:
                api.train_until(stop, config)
            except (InputError, RunError) as error:
                terminal.say(f"This run failed: {error}")
                failures[config.run.shown_name] = error
    if folders := RunFolder.at_or_in(sweep.folder):
        show_comparison(folders)
        write_report(folders, sweep.folder / REPORT)
        terminal.say(f"The comparison is in {sweep.folder / REPORT}")
    if failures:
        kind = InputError if all(isinstance(error, InputError) for error in failures.values()) else RunError
        causes = "".join(f"\n{name}: {error}" for name, error in failures.items())
        raise kind(f"{len(failures)} of {len(sweep.configs)} runs failed. The same command resumes them.{causes}")
