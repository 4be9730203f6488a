# All weights, on one node of 8 GPUs with 80 GB each, on which the roles are colocated.
# First: python -m rlsys.examples.gsm8k runs/gsm8k
run: {dir: runs/gsm8k-8-gpus, steps: 200, eval_every: 25, checkpoint_every: 25}
model: {path: Qwen/Qwen3-8B, micro_batch_tokens: 8192, activation_checkpointing: true}
data:
  train: ../runs/gsm8k/train.jsonl
  eval: ../runs/gsm8k/test.jsonl
  prompts_per_step: 128
  max_prompt_tokens: 512
  chat_template_args: {enable_thinking: false}
rewards: [{fn: "rlsys.examples.gsm8k:boxed_number"}]
rollout: {engine: vllm, group_size: 8, max_new_tokens: 1024, units_per_worker: 1}
algorithm: {name: grpo}
optimizer: {lr: 1.0e-6}
cluster:
  colocate: true
  learner: {workers: 8, zero_stage: 3}
  rollout: {workers: 8}
  reference: {on_learners: true}
  reward: {workers: 4}
