# Answers "draw 3 + 4" with the number and a bold picture of it.
# `make interleaved` passes model.path, data.train and data.eval.
run: {dir: runs/interleaved, steps: 200, eval_every: 100, checkpoint_every: 100, max_logged_samples: 16, print_every: 20}
data: {prompts_per_step: 16}
rewards:
  - {fn: "rlsys.examples.digits:bold_classifier"}
  - {fn: "rlsys.examples.digits:bold_judged", weight: 0}
  - {fn: "rlsys.examples.digits:judged", weight: 0}
  - {fn: "rlsys.examples.digits:variety", weight: 0}
rollout: {group_size: 8, max_new_tokens: 8}
eval: {temperature: 1.0, group_size: 128, pictures: 9}
algorithm: {name: grpo, reference: {divergence: jsd, beta: 0.5}}
optimizer: {lr: 3.0e-4}
