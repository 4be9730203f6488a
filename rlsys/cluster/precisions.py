"""Keeping each role of a run in the precision that `model.precision: auto` first gave it, on any later hardware."""

from collections.abc import Callable, Mapping
from typing import Self

from rlsys.config.schema import Config


class Precisions:
    """The precisions that a run's roles have taken, by role. It calls `save` with them whenever one is added.

    `taken` is None for a run of a release that did not record them. There, `auto` was float32 on every CPU.
    """

    def __init__(self, taken: Mapping[str, str] | None, save: Callable[[dict[str, str]], None] | None = None) -> None:
        self._taken = None if taken is None else dict(taken)
        self._save = save

    @classmethod
    def for_evaluation(cls, taken: Mapping[str, str] | None) -> Self:
        """Returns those for evaluating a run: float32 where it had that. bf16 is not kept, as a laptop may lack it."""
        return cls(taken and {role: precision for role, precision in taken.items() if precision == "fp32"})

    def config_for(self, config: Config, role: str, *, on_gpu: bool) -> Config:
        """Returns the config with which a worker of `role` starts."""
        if config.model.precision != "auto":
            return config
        taken = ({} if on_gpu else {role: "fp32"}) if self._taken is None else self._taken
        return config.in_precision(taken.get(role, "auto"))

    def record(self, role: str, precision: str) -> None:
        """Takes note of a started worker's precision, if it is the first of its role."""
        if self._taken is not None and role not in self._taken:
            self._taken[role] = precision
            if self._save:
                self._save(self._taken)
