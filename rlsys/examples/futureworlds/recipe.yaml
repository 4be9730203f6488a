# The published recipe of FutureWorlds (arXiv 2610.01019), for a Llama with its vocabulary of 9,008 tokens.
# Give model.path, which `rlsys world convert` writes, and data.train and data.eval.
run: {dir: runs/futureworlds, steps: 200, eval_every: 50, checkpoint_every: 50}
model: {kind: world, precision: fp32}
world: {horizon: 10, recent: 6, frame_codes: 4375, context_codes: 4375, action_bins: 256, fit_action_ranges: false}
data: {prompts_per_step: 16}
rewards: [{fn: neg_mae}, {fn: neg_lpips}]
rollout: {proposer: grouped_beam, group_size: 4, beams: 2, diversity_penalty: 0.1, max_sequences: 32}
eval: {beams: 4, horizons: [10, 20, 32], lpips: true}
algorithm:
  name: grpo
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  reduction: token
  reference: {divergence: k3, beta: 0.001}
optimizer: {lr: 1.0e-6}
