"""Log-probabilities and JSD with backward, in chunks against whole logits: `python -m benchmarks.head`.

Both go from the hidden states of policy and reference to the gradients of the hidden states and of the head, in
float32. Whole logits need most of 24 GB.
"""

import math
import resource
from statistics import median

import psutil
import torch

from benchmarks.common import apart, timed
from rlsys.model.head import Head
from rlsys.model.products import linear
from rlsys.objectives import score_logits

STEPS, CLASSES, WIDTH, BETA, ROUNDS = 4096, 150_000, 576, 0.04, 1


def chunked(hidden, weight, reference_hidden, reference_weight, choices):
    def chunk_loss(rows, logits):
        reference = Head(reference_weight).logits(reference_hidden[rows])
        scores = score_logits(logits, choices[rows], reference_logits=reference)
        return (BETA * scores.divergence - scores.logprobs).sum()

    return Head(weight).loss(hidden, chunk_loss)


def whole(hidden, weight, reference_hidden, reference_weight, choices):
    """As lean as autograd allows: the mixture needs no gradient, as that sums to zero."""
    log_p = linear(hidden, weight).log_softmax(-1)
    with torch.no_grad():
        log_q = linear(reference_hidden, reference_weight).log_softmax(-1)
        log_m = torch.logaddexp(log_p, log_q).sub_(math.log(2))
        from_reference = (log_q - log_m).mul_(log_q.exp_()).sum(-1)
    gap = log_p - log_m
    del log_q, log_m
    divergence = ((log_p.exp() * gap).sum(-1) + from_reference) / 2
    return (BETA * divergence - log_p.gather(-1, choices)[:, 0]).sum()


def measure(_, method):
    torch.manual_seed(0)
    hidden, reference_hidden = torch.randn(2, STEPS, WIDTH)
    weight, reference_weight = torch.randn(2, CLASSES, WIDTH).mul_(2 / WIDTH**0.5)
    leaves, choices = [hidden.requires_grad_(), weight.requires_grad_()], torch.randint(CLASSES, (STEPS, 1))

    def once():
        loss = globals()[method](*leaves, reference_hidden, reference_weight, choices)
        return [loss.item(), *(grad.norm(dim=-1).norm().item() for grad in torch.autograd.grad(loss, leaves))]

    before = psutil.Process().memory_info().rss
    numbers = once()
    memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return numbers, memory, median(timed(once)[1] for _ in range(ROUNDS))


def main():
    ours, memory, seconds = apart(measure, method="chunked")
    # An allocator that returns nothing to the system runs out of 24 GB on whole logits.
    theirs, their_memory, their_seconds = apart(measure, method="whole", allocator={})
    assert all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(ours, theirs, strict=True)), (ours, theirs)
    print(f"head in chunks: {memory / 1e9:.2f} GB, {seconds:.1f} s")
    print(f"whole logits: {their_memory / 1e9:.2f} GB, {their_seconds:.1f} s")
    print(f"  ratios: memory {their_memory / memory:.1f}, time {their_seconds / seconds:.2f}")


if __name__ == "__main__":
    main()
