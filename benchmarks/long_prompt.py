"""A long prompt in the learner, computed once against once for each pass: `python -m benchmarks.long_prompt`.

One update of SmolLM2-135M-Instruct with the default settings, on a prompt of 4,000 tokens with 8 samples of 256.
"""

import resource

import numpy as np

from benchmarks.common import MODEL, SAMPLES, apart, timed
from rlsys.utils.model_files import locate_model

PROMPT_TOKENS, NEW_TOKENS = 4000, 256


def update(scratch, samples, repeats):
    """Returns the tokens that the learner computed, the distinct ones, its seconds, and its peak memory in bytes."""
    import rlsys
    from rlsys.learner.algorithm import Algorithm
    from rlsys.learner.engine import Rendezvous
    from rlsys.learner.shares import share_batch
    from rlsys.learner.worker import LearnerWorker
    from rlsys.model.tree import splitting
    from rlsys.model.tree.prefix_tree import PrefixTree
    from rlsys.trajectory import Group, completions_of
    from tests import tiny

    if repeats:
        splitting._REPEATED_SHARE = np.inf
    settings = {"model": {"path": str(locate_model(MODEL)), "kind": "text"}, "data": {"train": "unused"}}
    config = rlsys.load_config(settings | {"rewards": [{"fn": "exact_match"}]})
    rng = np.random.default_rng(0)
    prompt = rng.integers(300, 9000, PROMPT_TOKENS)
    group = Group(tuple(tiny.completion(prompt, rng.integers(300, 9000, NEW_TOKENS)) for _ in range(samples)))
    learner = LearnerWorker(config, Rendezvous(str(scratch / "store")))
    (share,), _ = share_batch(Algorithm(config), 0, [completions_of(group)], [rng.random(samples)], 1, stale=False)
    # The start is its own reference, and hidden states of the right size cost the learner the same.
    head = learner.policy.token_head().weight.detach().numpy()
    learner.module.set_reference_heads({"text": {"weight": head, "bias": None}})
    references = {0: [{"text": np.zeros((NEW_TOKENS, head.shape[1]), np.float32)}] * samples}
    (metrics, _), seconds = timed(learner.train, share, {0: group}, references)
    distinct = len(PrefixTree.build([trajectory.segments[0].tokens for trajectory in group.trajectories]))
    return (
        metrics["policy/computed_tokens"],
        distinct,
        seconds,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )


def main():
    tokens, distinct, seconds, peak = apart(update, samples=SAMPLES, repeats=False)
    print(f"once: {tokens:,} tokens, {tokens / distinct:.2f} times the distinct; {seconds:.0f} s; {peak / 1e9:.1f} GB")
    # Its passes are all alike, so two of them reach its peak.
    tokens, _, seconds, their_peak = apart(update, samples=2, repeats=True)
    print(
        f"for each pass: {tokens // 2:,} tokens and {seconds / 2:.0f} s in each of {SAMPLES}; {their_peak / 1e9:.1f} GB"
    )
    print(f"peak memory, once against for each pass: {peak / their_peak:.2f}")


if __name__ == "__main__":
    main()
