# Answers "draw 3 + 4" with the number and its picture. `make interleaved` passes model.path, data.train and data.eval.
run: {dir: runs/interleaved, steps: 200, eval_every: 100, checkpoint_every: 100, max_logged_samples: 16, print_every: 20}
data: {prompts_per_step: 16}
rewards:
  - {fn: "rlsys.examples.digits:classifier"}
  - {fn: "rlsys.examples.digits:judged", weight: 0}
  - {fn: "rlsys.examples.digits:variety", weight: 0}
rollout: {group_size: 8, max_new_tokens: 8}
eval: {temperature: 1.0, group_size: 32, pictures: 10}
algorithm: {name: grpo, reference: {divergence: jsd, beta: 0.1}}
optimizer: {lr: 1.0e-4}
