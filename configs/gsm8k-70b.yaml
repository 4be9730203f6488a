# All weights of 70B, on 32 GPUs of 80 GB, on which the roles are colocated. Give it a shared run.dir.
# First: python -m rlsys.examples.gsm8k runs/gsm8k
run: {dir: runs/gsm8k-70b, steps: 200, eval_every: 25, checkpoint_every: 25}
model: {path: meta-llama/Llama-3.3-70B-Instruct, micro_batch_tokens: 4096, activation_checkpointing: true}
data:
  train: ../runs/gsm8k/train.jsonl
  eval: ../runs/gsm8k/test.jsonl
  prompts_per_step: 256
  max_prompt_tokens: 512
rewards: [{fn: "rlsys.examples.gsm8k:boxed_number"}]
rollout: {engine: vllm, tensor_parallel: 4, group_size: 8, max_new_tokens: 1024, units_per_worker: 1}
algorithm: {name: grpo}
optimizer: {lr: 1.0e-6}
cluster:
  colocate: true
  start_timeout: 3600
  learner: {workers: 32, zero_stage: 3}
  rollout: {workers: 8}
  reference: {on_learners: true}
  reward: {workers: 8}
