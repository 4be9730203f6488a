# Post-trains the pendulum's world model. `make world` passes model.path, data.train and data.eval.
run: {dir: runs/world, steps: 300, eval_every: 100, checkpoint_every: 100, max_logged_samples: 16, print_every: 20}
model: {kind: world}
world: {horizon: 6, clip_stride: 1}
data: {prompts_per_step: 32}
rewards: [{fn: neg_relative_mse}]
rollout: {proposer: grouped_beam, group_size: 4, beams: 2, diversity_penalty: 2.0}
algorithm: {name: grpo}
optimizer: {lr: 1.0e-4}
