# Teaches a small chat model to answer a question about a sentence in one word.
run: {dir: runs/quickstart, steps: 40, seed: 0, eval_every: 20, checkpoint_every: 20}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: train.jsonl
  eval: eval.jsonl
  prompts_per_step: 4
  # RL reinforces only what the model sometimes does. Without an example, many runs never try the bare word.
  system_prompt: |-
    user
    Zoe is 12. How old is the person? Answer in one word.
    assistant
    12
rewards:
  - {fn: exact_match, weight: 0.5}
  - {fn: "rewards.py:answer_share", weight: 0.5}
rollout: {group_size: 8, max_new_tokens: 6}
algorithm:
  name: grpo
  # Dividing by a group's deviation would make a little partial credit count as much as an exact answer,
  # and the model could settle on "The person is 37".
  advantage: group_centered
  reference: {divergence: jsd, beta: 0.04}
optimizer: {lr: 1.0e-5}
