# Post-trains the pendulum's world model. `make world` passes model.path, data.train and data.eval.
run: {dir: runs/world, steps: 120, eval_every: 0, checkpoint_every: 40, max_logged_samples: 16, print_every: 10}
world: {horizon: 12}
data: {prompts_per_step: 32}
rewards: [{fn: neg_relative_mse}]
rollout: {proposer: grouped_beam, group_size: 4, beams: 2, diversity_penalty: 2.0}
algorithm: {name: grpo, reference: {beta: 0}}
optimizer: {lr: 3.0e-4, decay: linear}
