PYTHON ?= python3
BIN := .venv/bin

.PHONY: .venv .venv-vllm quickstart agent distill world interleaved vision-language bytecode test test-fast test-ray test-real-models test-hosts test-vllm test-gpu gpu-bundle lint docs bench soak

.venv: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("rlsys needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,bench,world,rlvr-world,lpips,digits,lora,hub,math,agent,mcp,tensorboard,wandb,mlflow,s3,reasoning-gym]'
	touch $@

.venv-vllm: .venv-vllm/.installed

.venv-vllm/.installed: pyproject.toml tests/vllm/requirements.txt tests/vllm/engine.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --no-deps --requirement tests/vllm/requirements.txt --editable .
	.venv-vllm/bin/pip install --no-deps --require-hashes --requirement tests/vllm/engine.txt
	touch $@

quickstart: .venv
	$(BIN)/rlsys train quickstart

agent: .venv
	$(BIN)/rlsys train agent
	$(BIN)/rlsys eval runs/agent/config.yaml env.args.withhold=true

TEACHER := runs/quickstart/model

distill: | runs/halved
	$(BIN)/rlsys train distill model.path=runs/halved algorithm.reference.model=$(TEACHER) \
		data.train=rlsys/examples/quickstart/train.jsonl data.eval=rlsys/examples/quickstart/eval.jsonl

runs/halved: | $(TEACHER)
	$(BIN)/python -m rlsys.examples.halving $(TEACHER) $@

$(TEACHER): | .venv
	$(BIN)/rlsys train quickstart

START := runs/world-start
EPISODES := data.train=$(START)/episodes data.eval=$(START)/episodes

world: $(START)/sft/model
	$(BIN)/rlsys train world model.path=$< $(EPISODES)
	$(BIN)/rlsys eval runs/world/config.yaml

$(START)/episodes: | .venv
	$(BIN)/rlsys world record Pendulum-v1 $@ --episodes 3000 --held-out 512 --frames 14 --size 32 --crop 0.52 \
		--env-args '{"g": 3.7}'

$(START)/codec: | $(START)/episodes
	$(BIN)/rlsys world codec $(START)/episodes $@ --patch 32 --levels 5,4,4 --updates 2000

$(START)/random: | $(START)/codec
	$(BIN)/rlsys world model $(START)/codec $@ --layers 2 --width 64 --action-bins 8

$(START)/sft/model: | $(START)/random
	$(BIN)/rlsys train world-sft model.path=$(START)/random $(EPISODES)

DIGITS := runs/digits

interleaved: $(DIGITS)/sft/model
	$(BIN)/rlsys train interleaved model.path=$< data.train=$(DIGITS)/data/draw.jsonl data.eval=$(DIGITS)/data/draw-held-out.jsonl

vision-language: .venv | $(DIGITS)/data
	$(BIN)/rlsys train vision-language data.train=$(DIGITS)/data/read.jsonl data.eval=$(DIGITS)/data/read-held-out.jsonl

$(DIGITS)/data: | .venv
	$(BIN)/python -m rlsys.examples.digits $@

$(DIGITS)/codec: | $(DIGITS)/data
	$(BIN)/rlsys interleaved codec $(DIGITS)/data/images $@ --size 8 --patch 4 --bits 8 --batch 64 --updates 1500

$(DIGITS)/random: | $(DIGITS)/codec
	$(BIN)/rlsys interleaved model $(DIGITS)/data/base $(DIGITS)/codec $@

$(DIGITS)/sft/model: | $(DIGITS)/random
	$(BIN)/rlsys train interleaved-sft model.path=$(DIGITS)/random data.train=$(DIGITS)/data/drawn.jsonl

# The tests start many processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile rlsys again.
bytecode: .venv
	$(BIN)/python -m compileall -q rlsys

test: test-fast
	$(MAKE) test-ray

CORES ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

# The tests of a file stay together and in order, and share its fixtures.
test-fast: bytecode
	$(BIN)/pytest -m "not ray" --numprocesses=$(CORES) --maxprocesses=8 --dist=loadfile --no-loadscope-reorder

# One at a time, since each keeps several cores busy and some have time limits.
test-ray: bytecode
	$(BIN)/pytest -m ray --durations=20

# The tests themselves run offline.
test-real-models: .venv
	$(BIN)/python -c 'import rlsys; [rlsys.load_config(name, ["data.train=unused"]).model.folder() for name in ("quickstart", "vision-language")]'
	$(BIN)/pytest tests/real_models

# It needs root, to make network namespaces.
test-hosts: bytecode
	unshare --net $(BIN)/pytest tests/hosts

test-vllm: .venv-vllm
	.venv-vllm/bin/pytest tests/vllm

DEVICE ?= cuda
VLLM ?= yes
PARTS ?=
BUNDLE_PYTHON ?= 3.12
# A GPU is checked with the Python that you have, and the CPU with one of the environments above.
TEST_ENV := $(if $(filter cpu,$(DEVICE)),$(if $(filter no,$(VLLM)),.venv,.venv-vllm))

# For example: make test-gpu VLLM=no PARTS="doctor kernels"
test-gpu: $(TEST_ENV)
	$(if $(TEST_ENV),$(TEST_ENV)/bin/python,$(PYTHON)) -m tests.gpu --device=$(DEVICE) $(if $(filter no,$(VLLM)),--without-vllm) $(PARTS)

# For a GPU machine with no network. There: python3 -m tests.gpu.offline run --without-vllm [PART...]
gpu-bundle: .venv
	$(BIN)/python -m tests.gpu.offline pack $(BUNDLE_PYTHON)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv
	$(BIN)/python docs/make_config_page.py
	$(BIN)/python -m tests.families
	$(BIN)/python -m tests.sizes

bench: .venv .venv-vllm
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.world_search
	$(BIN)/python -m benchmarks.long_prompt
	$(BIN)/python -m benchmarks.episodes
	$(BIN)/python -m benchmarks.episodes --endpoint
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.streaming
	$(BIN)/python -m benchmarks.engines
	$(BIN)/python -m benchmarks.head
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.launch
	$(BIN)/python -m benchmarks.rank_memory
	$(BIN)/python -m benchmarks.weights

soak: .venv
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak --streaming --steps 400
