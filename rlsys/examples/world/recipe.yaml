# Post-trains the pendulum's world model. `make world` passes model.path, data.train and data.eval.
run: {dir: runs/world, steps: 80, eval_every: 40, checkpoint_every: 40, max_logged_samples: 16, print_every: 10}
# Trained on two frames, whose reward says more about each code, and judged on six.
world: {horizon: 2, clip_stride: 4}
eval: {horizons: [1, 6]}
data: {prompts_per_step: 48}
rewards: [{fn: neg_relative_mse}]
rollout: {proposer: grouped_beam, group_size: 4, beams: 2, diversity_penalty: 2.0}
algorithm: {name: grpo}
optimizer: {lr: 2.0e-5}
