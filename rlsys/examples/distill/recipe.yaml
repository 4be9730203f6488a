# Teaches a SmolLM2 with half of its layers to answer as the whole one does. `make distill` prepares that model and the data.
run: {dir: runs/distill, steps: 50, eval_every: 0, checkpoint_every: 0}
model: {path: "???"}
data: {train: "???", prompts_per_step: 16}
# With a weight of 0, this only measures.
rewards: [{fn: exact_match, weight: 0}]
rollout: {group_size: 2, max_new_tokens: 8}
algorithm:
  name: distill
  reference: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
optimizer: {lr: 1.0e-4, warmup_steps: 5, decay: linear}
