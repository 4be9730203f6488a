# Trains on a mixture of reasoning-gym's tasks, each graded by its own checker. It needs the extra reasoning-gym.
run: {dir: runs/reasoning-gym, steps: 30, eval_every: 15, checkpoint_every: 15}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  as_chat: true
  system_prompt: Give only the answer.
  prompts_per_step: 4
  train:
    - path: rlsys.examples.gym:rows
      name: sums
      weight: 3
      args: {task: chain_sum, size: 1000, max_terms: 2, max_digits: 1}
    - path: rlsys.examples.gym:rows
      name: legs
      weight: 1
      args: {task: leg_counting, size: 1000, min_animals: 1, max_animals: 1, max_instances: 2}
  # A held-out source gets another seed, and a training row that it happens to have too is left out.
  eval:
    - path: rlsys.examples.gym:rows
      name: sums
      args: {task: chain_sum, size: 32, max_terms: 2, max_digits: 1}
    - path: rlsys.examples.gym:rows
      name: legs
      args: {task: leg_counting, size: 16, min_animals: 1, max_animals: 1, max_instances: 2}
rewards: [{fn: "rlsys.examples.gym:score"}]
rollout: {group_size: 8, max_new_tokens: 8}
optimizer: {lr: 1.0e-5}
