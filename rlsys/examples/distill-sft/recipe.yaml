# The first stage of `make distill`: a few supervised steps, until the halved model writes something that a teacher can correct.
run: {dir: runs/distill-sft, steps: 40, eval_every: 0, checkpoint_every: 0}
model: {path: "???"}
data: {train: "???", prompts_per_step: 16}
# With a weight of 0, this only measures.
rewards: [{fn: exact_match, weight: 0}]
rollout: {max_new_tokens: 8}
algorithm: {name: sft}
optimizer: {lr: 3.0e-4, warmup_steps: 5, decay: linear}
