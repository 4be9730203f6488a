# Teaches a small vision-language model to read digits. `make vision-language` passes data.train and data.eval.
run: {dir: runs/vision-language, steps: 60, eval_every: 20, checkpoint_every: 30, keep_checkpoints: 1}
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  image_processor: {do_image_splitting: false, size: {longest_edge: 512}}
data: {prompts_per_step: 6}
rewards: [{fn: "rlsys.examples.digits:reads_digit"}]
rollout: {group_size: 16, max_new_tokens: 4}
algorithm: {name: grpo, advantage: group_centered}
optimizer: {lr: 5.0e-6, warmup_steps: 4, decay: linear, final_lr_ratio: 0.2}
