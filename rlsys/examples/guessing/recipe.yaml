# A small chat model guesses a number in up to three turns, and is told "Higher." or "Lower."
run: {dir: runs/guessing, steps: 30}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: numbers.csv, as_chat: true, prompts_per_step: 5}
env: {fn: "game.py:Guessing", max_turns: 3}
rollout: {group_size: 8, max_new_tokens: 8, stop: ["1", "2", "3", "4", "5"]}
algorithm: {name: grpo, advantage: group_centered}
optimizer: {lr: 3.0e-5}
