run:
  dir: /stored/lora
  name: null
  from: null
  from_step: null
  steps: 2
  seed: 0
  eval_every: 0
  checkpoint_every: 10
  keep_checkpoints: 2
  mirror: null
  mirror_options: {}
  keep_best: auto
  export_precision: fp32
  max_logged_samples: 256
  print_every: 1
  tensorboard: false
  wandb: {}
  mlflow: {}
  early_stop:
    metric: null
    target: null
    patience: null
    lower_is_better: null
model:
  path: /stored/inputs/text
  kind: text
  precision: auto
  micro_batch_tokens: 4096
  activation_checkpointing: false
  share_prefixes: true
  compile: true
  train_vision: false
  image_processor: {}
  revisions: {}
lora:
  rank: 2
  alpha: 32.0
  targets: []
  experts: true
  start: null
world:
  codec: null
  codec_args: {}
  horizon: 10
  recent: null
  clip_stride: null
  frame_codes: null
  context_codes: null
  action_bins: null
  action_ranges: null
  fit_action_ranges: null
  instruction_encoder: null
  instruction_layers: null
  instruction_width: null
  instruction_heads: null
  vgg: timm/vgg16.tv_in1k
  cache: null
interleaved:
  codec: null
  codec_args: {}
  steps: null
  bits: null
  begin_token: null
  end_token: null
  layers: null
  layers_args: {}
data:
  train: /stored/inputs/rows.jsonl
  eval: /stored/inputs/rows.jsonl
  subset: null
  train_split: null
  eval_split: null
  prompt_column: null
  answer_column: null
  image_column: null
  as_chat: false
  system_prompt: null
  prompts_per_step: 2
  shuffle: true
  retire_after: 0
  max_prompt_tokens: 4096
  overlong: refuse
  chat_template_args: {}
  short_episodes: refuse
rewards:
- fn: length
  weight: 1.0
  name: length_fn
  args: {}
  timeout: 300.0
  max_failed: 0.0
  model: null
  source: null
- fn: regex
  weight: 1.0
  name: regex
  args:
    pattern: '[a-d]$'
  timeout: 300.0
  max_failed: 0.0
  model: null
  source: null
env:
  agent: null
  fn: null
  args: {}
  tools: []
  max_turns: 8
  max_tokens: 4096
  timeout: 60.0
  max_failed: 0.1
  max_episodes: 1024
rollout:
  engine: auto
  tensor_parallel: 1
  vllm: {}
  proposer: sample
  group_size: 4
  beams: 2
  diversity_penalty: 0.1
  max_new_tokens: 8
  min_new_tokens: 0
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  tie_retries: 0
  max_sequences: 256
  cache_gb: auto
  units_per_worker: 2
eval:
  temperature: 0.0
  group_size: 1
  pass_at: []
  pass_of: null
  pass_reward: 1.0
  beams: null
  samples: null
  horizons: []
  lpips: false
  object_threshold: 0.25
  pictures: 8
  controls: true
algorithm:
  name: grpo
  advantage: group_normalized
  surrogate: clipped
  advantage_args: {}
  surrogate_args: {}
  timeout: 30.0
  reduction: trajectory
  reference:
    model: null
    divergence: jsd
    beta: 0.04
    payload: auto
  entropy_coef: 0.0
  importance_cap: auto
  importance_band: null
  importance_level: factor
  separate_rewards: false
  standardize_batch: false
  overlong_share: 0.0
  skip_truncated: false
  mini_batches: 1
  epochs: 1
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  ratio: factor
  clip_mode: null
  weight: null
  regularizer: null
  regularizer_coef: null
  temp: null
  epsilon_low: null
  epsilon_high: null
  epsilon_low_prime: null
  epsilon_high_prime: null
  ratio_cap: null
  tau_positive: null
  tau_negative: null
  gamma: null
  gae_lambda: null
  value_coef: null
  value_clip: null
  value_lr: null
optimizer:
  lr: 0.02
  beta1: 0.9
  beta2: 0.999
  eps: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_steps: 0
  decay: constant
  final_lr_ratio: 0.0
  max_skipped_updates: 3
sync:
  interval: 1
  offset: 0
  streaming: false
  offline: false
  sparse: auto
cluster:
  address: null
  start_timeout: 900.0
  wait_for_nodes: auto
  hang_timeout: 1800.0
  max_restarts: 3
  colocate: auto
  in_process: false
  resident: auto
  rollout:
    workers: 1
    cpus: auto
    gpus: auto
    resources: {}
  reference:
    workers: 1
    cpus: auto
    gpus: auto
    resources: {}
    on_learners: auto
  reward:
    workers: 1
    cpus: auto
    gpus: auto
    resources: {}
  reward_model:
    workers: 1
    cpus: auto
    gpus: auto
    resources: {}
  environment:
    workers: 1
    cpus: auto
    gpus: auto
    resources: {}
  learner:
    workers: 1
    cpus: auto
    gpus: auto
    resources: {}
    zero_stage: 2
    offload: none
