# A small chat model learns to search a directory and answer, inside an agent on the OpenAI client.
run: {dir: runs/agent, steps: 40, eval_every: 20, checkpoint_every: 20}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl, prompts_per_step: 6}
env: {agent: "agent.py:run"}
rollout: {group_size: 8, max_new_tokens: 8}
algorithm: {name: grpo, advantage: group_centered}
optimizer: {lr: 1.0e-5}
