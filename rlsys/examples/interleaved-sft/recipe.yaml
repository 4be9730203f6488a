# The supervised start of `make interleaved`, which passes model.path and data.train.
run: {dir: runs/digits/sft, steps: 600, checkpoint_every: 0, max_logged_samples: 0, print_every: 100}
data: {prompts_per_step: 64}
algorithm: {name: sft}
optimizer: {lr: 3.0e-3, beta2: 0.99, warmup_steps: 20, decay: cosine}
