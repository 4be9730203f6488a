# The supervised start of `make world`, which passes model.path, data.train and data.eval.
run: {dir: runs/world-start/sft, steps: 1500, eval_every: 500, checkpoint_every: 500, max_logged_samples: 0, print_every: 100}
world: {horizon: 12, recent: 2}
data: {prompts_per_step: 32}
rewards: [{fn: neg_relative_mse}]
algorithm: {name: sft}
optimizer: {lr: 3.0e-3, beta2: 0.99, weight_decay: 0.1, warmup_steps: 50, decay: cosine}
