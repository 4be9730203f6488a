"""What a learner actor does. It is one DeepSpeed rank: all ranks get the same calls in the same order."""

import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product, zip_longest
from pathlib import Path
from statistics import fmean

import torch

from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError, renaming_key
from rlsys.learner.algorithm import Algorithm, learning_rate, value_learning_rate
from rlsys.learner.bucket_sizes import SNAPSHOT_SHARE
from rlsys.learner.collecting import collect
from rlsys.learner.engine import STATES, Rendezvous, ZeroEngine, gather, join_ranks
from rlsys.learner.module import LearnerModule
from rlsys.learner.sharding import gathered, load_sharded_policy
from rlsys.learner.shares import Example, Share, owned_indices
from rlsys.learner.storage import POLICY_PREFIX, PartWriter, not_saved, part_files, read_part
from rlsys.learner.update import Update
from rlsys.model.compiled_layers import compile_layers, keep_layers_eager
from rlsys.model.hollow import unrounded_weights
from rlsys.model.loading import load_policy
from rlsys.model.model_config import vocabulary_size
from rlsys.model.offload import Offloaded
from rlsys.model.policy import Policy
from rlsys.model.precision import resolve_precision
from rlsys.model.weights import Bucket, plan_buckets
from rlsys.objectives import Statistics
from rlsys.trajectory import Advantages, Group, ReferenceScores
from rlsys.utils.memory import available_memory
from rlsys.utils.tensors import local_device, to_array, to_tensor


@dataclass
class Counters:
    """The learner's state besides its tensors."""

    version: int = 0
    updates: int = 0
    skipped_in_a_row: int = 0
    updates_before_critic: int = 0  # of the run that this one goes on from, if that had none


class LearnerWorker:
    """Holds the policy and its optimiser as one rank, and trains, publishes, saves and restores them."""

    def __init__(self, config: Config, rendezvous: Rendezvous) -> None:
        self._config = config
        self._algorithm = Algorithm(config)
        join_ranks(rendezvous, local_device())
        self.precision = "fp32" if "fp32" in gather(resolve_precision(config)) else "bf16"  # nodes may differ
        self.policy = _load(config.in_precision(self.precision))
        compile_layers(self.policy, sharded=config.cluster.learner.zero_stage == 3)
        # Compiled layers give their gradients in another order, and ZeRO reduces them in the order in which they come.
        if reasons := [reason for reason in gather(self.policy.eager_layers_because) if reason]:
            keep_layers_eager(self.policy, f"on another rank, {reasons[0]}")
        if config.model.activation_checkpointing:
            self.policy.checkpoint_activations()
        elif self.policy.adapters:
            self.policy.adapters.recompute_experts()
        reference = self._load_reference()
        heads = list(dict.fromkeys([*self.policy.head_parameters(), *(reference or self.policy).head_parameters()]))
        with gathered(heads):
            self.module = LearnerModule(self.policy, reference, config, critic=self._algorithm.has_critic)
        external = self.policy.adapters.borrowed_parameters() if self.policy.adapters else {}
        if reference and reference.adapters:
            external |= reference.adapters.borrowed_parameters()
        external[self.module] = heads
        self.engine = ZeroEngine(
            self.module, self.module.value_head, external, config.optimizer, config.cluster.learner
        )
        self._counters = Counters()
        self._writer: PartWriter | None = None  # of the last checkpoint
        sizes = {name: shape.numel() for name, shape in self.engine.shapes.items()}
        itemsize = self.engine.dtype.itemsize
        self.buckets = plan_buckets(
            {name: size * itemsize for name, size in sizes.items() if name.startswith(POLICY_PREFIX)}
        )
        self._parts = plan_buckets({name: size * torch.float32.itemsize for name, size in sizes.items()})
        if self.engine.dtype != torch.float32 and (config.lora.start or not config.lora.rank):
            # The master weights must start from the stored ones, not from their rounding to bf16.
            for name, weight in unrounded_weights(config):
                self.engine.write(POLICY_PREFIX + name, "weights", weight)
        self._idle_step()

    def train(
        self, share: Share, groups: Mapping[int, Group], references: Mapping[int, ReferenceScores] | None
    ) -> tuple[dict[str, float], Advantages]:
        """Trains its share of the next batch. Returns the batch's metrics, and the advantages that a critic gave."""
        self.finish_saving(wait=False)
        algorithm = self._algorithm
        updates = [self._make_update(examples, groups, references) for examples in share.updates]
        for update in updates:
            if self.module.reference:
                update.score_reference()
            update.prepare(stale=share.stale, only_update=len(updates) * algorithm.config.epochs == 1)

        objective = algorithm.objective(exact_logprobs=self._has_exact_logprobs(groups.values()))
        rates = self._learning_rates(batch=self._counters.version)
        summaries, norms = [], []
        for number, update in enumerate(updates * algorithm.config.epochs):
            rank_statistics = update.accumulate(objective, off_policy=share.stale or number > 0)
            statistics = Statistics()
            for totals in self.engine.gather(rank_statistics.totals()):
                statistics.merge(totals)
            summaries.append(statistics.summary())
            norms.append(self._step(rates))
        self._counters.version += 1

        advantages: Advantages = {}
        if algorithm.has_critic:
            for update in updates:
                keys = [(example.slot, example.member) for example in update.examples]
                advantages |= zip(keys, update.mean_advantages(), strict=True)
        metrics = _metrics(summaries, norms, len(updates)) | rates
        metrics["policy/computed_tokens"] = sum(self.engine.gather(sum(update.computed_tokens for update in updates)))
        if algorithm.config.supervised:
            del metrics["policy/logprob_gap"]  # there is no sampler
        return metrics, advantages

    def loss(self, share: Share, groups: Mapping[int, Group]) -> float:
        """Returns the mean of -log p over the steps of all ranks' shares. It trains nothing."""
        totals = self._make_update(share.updates[0], groups, None).logprob_totals()
        sums, counts = zip(*self.engine.gather(totals), strict=True)
        return -sum(sums) / sum(counts)

    def weights(self) -> Iterator[Bucket]:
        """Yields this rank's part of `buckets`, so that no one node holds or sends a whole version of the weights."""
        rank_buckets = owned_indices(len(self.buckets), self.engine.rank, self.engine.ranks)
        for index, names in enumerate(self.buckets):
            if tensors := self.engine.compute_weights(names, wanted=index in rank_buckets):
                yield {name.removeprefix(POLICY_PREFIX): to_array(tensor) for name, tensor in tensors.items()}

    def begin_saving(
        self, folder: Path, older: Iterable[tuple[int, int, Bucket]], *, moments: bool = True
    ) -> dict[str, int]:
        """Copies this rank's part of a checkpoint to main memory, and returns the counters for `restore`.

        The files are then written in the background, and last the rank's receipt. Where memory is short, it waits for
        some of them. `older` holds earlier weights to store too, as (version, index, bucket). Without `moments`,
        AdamW's moments are left out.
        """
        self.finish_saving()
        engine = self.engine
        neighbours = engine.gather(socket.gethostname()).count(socket.gethostname())
        writer = self._writer = PartWriter(folder, SNAPSHOT_SHARE * available_memory() / neighbours)
        files = list(product(STATES if moments else ["weights"], range(len(self._parts))))
        by_rank = (
            [files[number] for number in owned_indices(len(files), rank, engine.ranks)] for rank in range(engine.ranks)
        )
        for turn in zip_longest(*by_rank):  # a file for each rank, or None
            parts = [(file[0], self._parts[file[1]]) if file else ("weights", []) for file in turn]
            if tensors := collect(engine, parts):
                state, index = turn[engine.rank]
                writer.write(state, index, tensors)
        for version, index, bucket in older:
            writer.write(f"version-{version}", index, {name: to_tensor(part).clone() for name, part in bucket.items()})
        writer.close(engine.rank)
        return asdict(self._counters)

    def finish_saving(self, *, wait: bool = True) -> None:
        """Raises RunError on all ranks if one could not write a file. First it may `wait` until all are written."""
        if self._writer and (causes := list(filter(None, self.engine.gather(self._writer.failure(wait=wait))))):
            raise not_saved(causes[0])

    def restore(self, folder: Path, counters: Mapping[str, int]) -> None:
        """Loads weights, moments and counters from a checkpoint. Raises InputError if it does not fit the model.

        The checkpoint may be that of a run with another algorithm. A critic that only one of the two has is dropped, or
        starts anew.
        """
        self._counters = Counters(**counters)
        for state in STATES:
            missing = dict(self.engine.shapes)
            for file in part_files(folder, state):
                for name, tensor in read_part(file).items():
                    if not name.startswith(POLICY_PREFIX) and not self._algorithm.has_critic:
                        continue
                    if missing.pop(name, None) != tensor.shape:
                        raise InputError(f"run.dir: {file} holds {name}, which does not fit the model")
                    self.engine.write(name, state, tensor)
            if of_policy := [name for name in missing if name.startswith(POLICY_PREFIX)]:
                raise InputError(f"run.dir: {folder} lacks the {state} of {of_policy[0]}")
            if missing:
                self._counters.updates_before_critic = self._counters.updates
            if state == "weights":
                self._idle_step()

    def sleep(self) -> None:
        """Offloads all tensors to main memory, which frees the GPU for a colocated role."""
        self._offloaded = Offloaded((self.module, self.engine))

    def wake(self) -> None:
        """Moves the tensors back to the GPU after `sleep`."""
        self._offloaded.reload()

    def _load_reference(self) -> Policy | None:
        """Returns the reference if the learners run it. That is the policy itself where it is that without adapters."""
        config = self._config
        if not config.reference_on_learners:
            return None
        if config.reference_is_base:
            return self.policy
        with renaming_key("model.path", REFERENCE_KEY if config.algorithm.reference.model else "model.path"):
            reference = _load(config.for_reference().in_precision(self.precision))
        reference.serve_as_reference(vocabulary_size(config.model.folder()))
        with torch.no_grad():
            compile_layers(reference, sharded=config.cluster.learner.zero_stage == 3)
        return reference

    def _make_update(
        self, examples: Sequence[Example], groups: Mapping[int, Group], references: Mapping[int, ReferenceScores] | None
    ) -> Update:
        budget = self._config.model.micro_batch_tokens
        return Update(self.module, self.engine, self._algorithm, examples, groups, references, budget)

    def _has_exact_logprobs(self, groups: Iterable[Group]) -> bool:
        """Returns whether the same code samples and trains the whole batch in float32. All ranks get one answer.

        The config cannot tell, as each worker settles `auto` precision and engine on the hardware that it has.
        """
        exact = self.engine.dtype == torch.float32 and all(group.exact_logprobs for group in groups)
        return all(self.engine.gather(exact))

    def _learning_rates(self, batch: int) -> dict[str, float]:
        """Returns the batch's `lr`, and with a critic its `value_lr`."""
        rates = {"lr": learning_rate(self._config.optimizer, batch, self._config.run.steps)}
        if self.module.value_head is not None:
            rates["value_lr"] = value_learning_rate(self._config, self.module.value_head.in_features, batch)
        return rates

    def _step(self, rates: Mapping[str, float]) -> float | None:
        norm = self.engine.step(**rates)
        counters = self._counters
        if norm is None:
            counters.skipped_in_a_row += 1
        else:
            counters.updates += 1
            counters.skipped_in_a_row = 0
        if counters.skipped_in_a_row >= self._config.optimizer.max_skipped_updates:
            raise RunError(
                f"the gradient was not finite in {counters.skipped_in_a_row} updates in a row, the last at step "
                f"{counters.version + 1}; check the size of the rewards, or lower optimizer.lr"
            )
        return norm

    def _idle_step(self) -> None:
        """Steps at a rate of 0, which makes AdamW's state and copies the master weights to the compute weights."""
        update = self._make_update([], {}, None)
        update.prepare(stale=False, only_update=True)
        update.accumulate(self._algorithm.objective(exact_logprobs=True), off_policy=False)
        if self.engine.step(lr=0.0, value_lr=0.0) is None:
            raise InputError("model.path: the model's activations are not finite; its weights may be damaged")
        counters = self._counters
        self.engine.set_update_counts(counters.updates, counters.updates - counters.updates_before_critic)


def _load(config: Config) -> Policy:
    """Returns a policy for a rank, which at stage 3 holds only its part."""
    return load_sharded_policy(config) if config.cluster.learner.zero_stage == 3 else load_policy(config)


def _metrics(summaries: list[dict[str, float]], norms: list[float | None], mini_batches: int) -> dict[str, float]:
    """Returns the means over a batch's updates. Counts of steps are those of one pass over the batch."""
    metrics = {"policy/logprob_gap": 0.0}
    for name in dict.fromkeys(name for summary in summaries for name in summary):
        mean = fmean(summary[name] for summary in summaries if name in summary)
        metrics[name] = round(mean * mini_batches) if name.endswith("/steps") else mean
    applied = [norm for norm in norms if norm is not None]
    return metrics | {"grad_norm": fmean(applied or [float("nan")]), "skipped_updates": len(norms) - len(applied)}
