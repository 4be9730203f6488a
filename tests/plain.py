"""The methods written out plainly, sharing no code with rlsys: one sequence at a time, whole logits, float64."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", use_kernels=False
    )
    return model.eval()


def forward(model, trajectory, temperature=1.0):
    """Log-probabilities [steps, classes], those of the choices [steps], and last hidden states [steps, width]."""
    parts = zip(*(_forward(model, segment, temperature) for segment in trajectory.segments), strict=True)
    return tuple(map(torch.cat, parts))


def _forward(model, segment, temperature):
    (steps,) = segment.steps.values()
    model.features = segment.instruction and torch.tensor(segment.instruction.features)
    output = model(torch.tensor(segment.tokens)[None].long(), output_hidden_states=True, use_cache=False)
    at = torch.tensor(steps.positions)
    every = (output.logits[0, at, : getattr(model, "codes", None)].double() / temperature).log_softmax(-1)
    return (
        every,
        every[torch.arange(len(at)), torch.tensor(steps.choices[:, 0]).long()],
        output.hidden_states[-1][0, at],
    )


def load_for(config, folder=None):
    """With a world model's frame codes, and its cross-attention's weights in `.cross`."""
    folder = folder or config.model.path
    model, stored = load(folder), Path(folder, "instruction.safetensors")
    model.codes = config.world.frame_codes
    model.cross = {name: w.requires_grad_() for name, w in load_file(stored).items()} if stored.exists() else {}

    def read(index, _, args):
        if model.features is None:
            return None
        q, k, v, o = (model.cross[f"{index}.{name}.weight"] for name in ("query", "key", "value", "output"))
        x, f = (y / (y.square().mean(-1, keepdim=True) + 1e-6).sqrt() for y in (args[0][0], model.features))
        heads = zip(*(y.chunk(config.world.instruction_heads, -1) for y in (x @ q.T, f @ k.T, f @ v.T)), strict=True)
        return args[0] + torch.cat([(a @ b.T / a.shape[1] ** 0.5).softmax(-1) @ c for a, b, c in heads], -1) @ o.T

    for index in config.world.instruction_layers if model.cross else ():
        model.model.layers[index].register_forward_pre_hook(partial(read, index))
    return model


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def full_divergence(name, log_p, log_q):
    log_m = torch.logaddexp(log_p, log_q) - np.log(2)
    jsd = (kl(log_p, log_m) + kl(log_q, log_m)) / 2
    return {"jsd": jsd, "reverse_kl": kl(log_p, log_q), "forward_kl": kl(log_q, log_p)}[name]


class Trainer:
    """Takes the same config as the learner, and the same batches."""

    def __init__(self, config):
        self.config, self.algorithm, self.version = config, config.algorithm, 0
        self.model = load_for(config)
        self.reference = load_for(config, config.algorithm.reference.model).requires_grad_(False)
        self.parameters = {f"policy.model.{name}": p for name, p in self.model.named_parameters()}
        self.parameters |= {f"policy.instruction.{name}": p for name, p in self.model.cross.items()}
        o = config.optimizer
        self.adam = torch.optim.AdamW(self.parameters.values(), o.lr, (o.beta1, o.beta2), o.eps, o.weight_decay)
        if self.algorithm.advantage == "gae":
            width, rate = self.model.config.hidden_size, self.algorithm.value_lr
            weight, bias = torch.zeros(1, width, requires_grad=True), torch.zeros(1, requires_grad=True)
            self.parameters |= {"value_head.weight": weight, "value_head.bias": bias}
            rate = {"auto": 0.1 / width, "policy": o.lr}.get(rate, rate)
            self.adam.add_param_group({"params": [weight, bias], "lr": rate})

    def state(self):
        return {
            (name, state): (p if state == "weights" else self.adam.state[p][state]).detach().clone()
            for name, p in self.parameters.items()
            for state in ("weights", "exp_avg", "exp_avg_sq")
        }

    def train(self, groups, rewards):
        """Returns the mean loss and gradient norm of the batch's updates."""
        prepared = [self._prepare(group, own) for group, own in zip(groups, rewards, strict=True)]
        if self.algorithm.standardize_batch:
            every = torch.stack([item[1] for items in prepared for item in items])
            mean, deviation = every.mean(), every.std() + 1e-6
            prepared = [[(t, (a - mean) / deviation, *rest) for t, a, *rest in items] for items in prepared]
        parts = np.array_split(np.arange(len(groups)), self.algorithm.mini_batches)
        results, most = [], self.config.rollout.max_new_tokens
        for part in parts * self.algorithm.epochs:
            losses = [self._losses(*item) for index in part for item in prepared[index]]
            loss = {
                "trajectory": sum(x.mean() for x in losses) / len(losses),
                "token": torch.cat(losses).mean(),
                "constant": torch.cat(losses).sum()
                / len(losses)
                / (len(losses[0]) if not self.config.kind.writes_text else most),
            }[self.algorithm.reduction]
            self.adam.zero_grad()
            loss.backward()
            limit = self.config.optimizer.max_grad_norm or float("inf")
            results.append((loss.item(), torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit).item()))
            self.adam.step()
        self.version += 1
        return np.mean(results, 0)

    def _is_decoupled(self):
        a = self.algorithm
        exempt = a.importance_cap is None or (a.importance_cap == "auto" and a.name in ("rec", "opmd"))
        return self.config.sync.streaming and not exempt

    def _values(self, hidden):
        return (hidden @ self.parameters["value_head.weight"][0] + self.parameters["value_head.bias"]).double()

    @torch.no_grad()
    def _prepare(self, group, rewards):
        if stretch := int(self.algorithm.overlong_share * (most := self.config.rollout.max_new_tokens)):
            over = [max(0, trajectory.count() - (most - stretch)) / stretch for trajectory in group.trajectories]
            rewards = [None if reward is None else reward - cost for reward, cost in zip(rewards, over, strict=True)]
        a, scored = self.algorithm, np.array([reward for reward in rewards if reward is not None])
        for_each = [(t, reward) for t, reward in zip(group.trajectories, rewards, strict=True) if reward is not None]
        items = []
        for trajectory, reward in for_each:
            _, own, hidden = forward(self.model, trajectory, self.config.rollout.temperature)
            recorded = [steps.logprobs[:, 0] for segment in trajectory.segments for steps in segment.steps.values()]
            sampler = torch.tensor(np.concatenate(recorded)).double()
            values = None
            if a.advantage == "gae":
                values, n = self._values(hidden), len(own)
                errors = [(a.gamma * values[t + 1] if t + 1 < n else reward) - values[t] for t in range(n)]
                advantage = [
                    sum((a.gamma * a.gae_lambda) ** (k - t) * errors[k] for k in range(t, n)) for t in range(n)
                ]
            elif a.advantage == "supervised":
                advantage = 1.0
            elif len(scored) < 2 or np.ptp(scored) == 0:
                advantage = 0.0
            elif a.advantage.endswith(":ranks"):
                advantage = a.advantage_args["scale"] * ((scored < reward).sum() - (len(scored) - 1) / 2)
            else:
                advantage = {
                    "group_normalized": (reward - scored.mean()) / (scored.std(ddof=1) + 1e-6),
                    "group_centered": reward - scored.mean(),
                    "leave_one_out": reward - (scored.sum() - reward) / (len(scored) - 1),
                }[a.advantage]
            old = own if group.version == self.version or self._is_decoupled() else sampler
            items.append((trajectory, torch.tensor(advantage, dtype=torch.float64), old, sampler, values))
        return items

    def _losses(self, trajectory, advantage, old, sampler, old_values):
        a, temperature = self.algorithm, self.config.rollout.temperature
        every, chosen, hidden = forward(self.model, trajectory, temperature)
        penalty = 0.0
        if a.reference.beta:
            reference_every, reference_chosen, _ = forward(self.reference, trajectory, temperature)
            d, name = reference_chosen - chosen, a.reference.divergence
            sampled = {"k1": -d, "k2": d**2 / 2, "k3": d.exp() - d - 1}
            divergence = sampled[name] if name in sampled else full_divergence(name, every, reference_every)
            penalty = a.reference.beta * divergence
        shaped = advantage
        if a.reference.beta and a.reference.divergence == "k1":
            shaped, penalty = advantage - penalty.detach(), 0.0
        loss = -self._surrogate(chosen, old, shaped)
        cap = a.importance_cap
        if cap == "auto":  # this trainer is float32, and so are the samplers beside it
            cap = 2 if self._is_decoupled() else None
        weight = ((old - sampler).sum() if a.importance_level == "trajectory" else old - sampler).exp()
        if a.importance_band:
            loss = loss * weight * (a.importance_band[0] <= weight) * (weight <= a.importance_band[1])
        elif cap:
            loss = loss * weight.clamp(max=cap)
        if a.regularizer not in (None, "none"):
            loss = loss + a.regularizer_coef * ((chosen - old) ** 2 if a.regularizer == "k2" else -chosen)
        loss = loss + penalty + a.entropy_coef * (every.exp() * every).sum(-1)
        if old_values is not None:
            values, returns = self._values(hidden), advantage + old_values
            error = (values - returns) ** 2
            if a.value_clip:
                near = old_values + (values - old_values).clamp(-a.value_clip, a.value_clip)
                error = torch.max(error, (near - returns) ** 2)
            loss = loss + a.value_coef * error / 2
        return loss

    def _surrogate(self, chosen, old, advantage):
        a, ratio = self.algorithm, (chosen - old).exp()
        if a.surrogate.endswith(":squashed"):
            return advantage * ratio ** a.surrogate_args["power"]
        if a.surrogate == "cispo":
            return ratio.detach().clamp(max=a.ratio_cap) * advantage * chosen
        if a.surrogate == "sapo":
            tau = a.tau_positive if advantage > 0 else a.tau_negative
            return 4 / tau * advantage / (1 + (tau * (1 - ratio)).exp())
        if a.surrogate == "rec":
            ratio = ratio.detach()
            inside = torch.where(advantage >= 0, ratio <= 1 + a.epsilon_high, ratio >= 1 - a.epsilon_low)
            weight = {"none": 1, "importance_sampling": ratio, "advantage": (advantage / a.temp).exp()}[a.weight]
            return advantage * weight * chosen * {"none": 1, "one-side": inside}[a.clip_mode]
        if a.ratio == "trajectory":
            ratio = (chosen - old).mean().exp().expand_as(chosen)
        value = torch.min(ratio * advantage, ratio.clamp(1 - a.clip_low, 1 + a.clip_high) * advantage)
        return torch.where(advantage < 0, torch.max(value, a.dual_clip * advantage), value) if a.dual_clip else value


def assert_same_state(ours, theirs, tolerance=1e-3):
    """By each tensor's size, because one that is wrong throughout must not hide behind an absolute tolerance."""
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        floor = {"weights": 1e-6, "exp_avg": 1e-7, "exp_avg_sq": 1e-12}[key[1]]
        allowed = (tolerance / 100 if key[1] == "weights" else tolerance) * expected.norm() + floor
        assert (ours[key] - expected).norm() <= allowed, (key, (ours[key] - expected).norm(), expected.norm())


def assert_scored_as(model, groups, temperature=1.0, tolerance=2e-4):
    """The log-probabilities that an engine has recorded for text are those of the plain forward pass."""
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        with torch.no_grad():
            expected = forward(model, trajectory, temperature)[1]
        np.testing.assert_allclose(trajectory.segments[0].steps["text"].logprobs[:, 0], expected, atol=tolerance)


def assert_scored_by_version(models, groups, tolerance=2e-4):
    """Each step has the log-probability that the model of its own version gives to it, from the first token on."""
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        with torch.no_grad():
            by_version = {version: forward(model, trajectory)[1] for version, model in models.items()}
        expected = [by_version[version][step] for step, version in enumerate(trajectory.versions)]
        recorded = [steps.logprobs[:, 0] for segment in trajectory.segments for steps in segment.steps.values()]
        np.testing.assert_allclose(np.concatenate(recorded), expected, atol=tolerance)
