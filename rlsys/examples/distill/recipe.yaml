# Teaches a SmolLM2 with half of its layers to answer as the quickstart's trained model does. `make distill` prepares both.
run: {dir: runs/distill, steps: 60, eval_every: 20, checkpoint_every: 0}
model: {path: "???"}
data:
  train: "???"
  prompts_per_step: 12
  # The quickstart's, with which the teacher was trained. Remove it for other data.
  system_prompt: |-
    user
    Zoe is 12. How old is the person? Answer in one word.
    assistant
    12
# With a weight of 0, this only measures.
rewards: [{fn: exact_match, weight: 0}]
rollout: {group_size: 1, max_new_tokens: 6}
algorithm:
  name: distill
  # The reverse KL hardly pulls towards tokens that the student never samples, and this one starts far off.
  reference: {model: "???", divergence: forward_kl}
optimizer: {lr: 2.0e-4, warmup_steps: 5, decay: linear}
