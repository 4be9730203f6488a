# Teaches a small chat model to answer a question about a sentence in one word.
run: {dir: runs/quickstart, steps: 30, seed: 0, eval_every: 10, checkpoint_every: 15}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl, prompts_per_step: 4}
rewards:
  - {fn: exact_match, weight: 0.7}
  - {fn: contains, weight: 0.3}  # partial credit for the answer inside a longer reply
rollout: {group_size: 8, max_new_tokens: 6}
algorithm:
  name: grpo
  reference: {divergence: jsd, beta: 0.04}
optimizer: {lr: 3.0e-5}
