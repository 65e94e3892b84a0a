# Every target builds the environment that it needs.
PYTHON ?= python3
VENV := .venv
REFERENCE := .venv-reference
LLAMA_CPP := build/llama.cpp
DEVICE := build/device
# uv builds in seconds what takes pip minutes. Without bytecode, each start compiles PaddleNLP again.
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode

.PHONY: quickstart install test test-device lint reference llama-cpp benchmark docs

quickstart: install
	$(VENV)/bin/paddle-sft quickstart

install: $(VENV)/.installed

test: $(VENV)/.test-tools
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The accelerator's code path, on a stand-in device. It needs g++.
test-device: $(VENV)/.test-tools $(DEVICE)/plugin/stand_in.so
	CUSTOM_DEVICE_ROOT=$(abspath $(DEVICE))/plugin FLAGS_use_stride_kernel=0 \
		$(VENV)/bin/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder tests/device $(ARGS)

lint: $(VENV)/.test-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# torch and transformers, which `make test` compares against once they are there.
reference: $(REFERENCE)/.installed

# conda-forge's llama.cpp, in which `make test` runs GGUF files once it is there. It needs micromamba.
llama-cpp: $(LLAMA_CPP)/bin/llama-server

# DATA is GSM8K's training file. Nothing else should be running.
benchmark: install .venv-trl/.installed .venv-llmcompressor/.installed .venv-paddleformers/.installed
	$(VENV)/bin/python tools/benchmark/compare.py $(or $(DATA),data/gsm8k/train.jsonl) $(ARGS)

docs: install
	$(VENV)/bin/python tools/settings_reference.py > docs/settings.md

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet uv

$(VENV)/.installed: setup.py | $(VENV)/bin/uv
	$(INSTALL) --python $(VENV) --editable '.[cpu]'
	touch $@

$(VENV)/.test-tools: $(VENV)/.installed
	$(INSTALL) --python $(VENV) --editable '.[cpu,test]'
	touch $@

# PaddleNLP's pin of `tokenizers` holds the extra at transformers 4, so transformers 5 goes into a folder beside it.
# torch comes through pip, whose settings may lead to a small CPU build.
$(REFERENCE)/.installed: setup.py | $(VENV)/bin/uv
	$(PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/python -m pip install --quiet torch==2.13.0
	$(INSTALL) --python $(REFERENCE) --editable '.[reference]'
	$(INSTALL) --python $(REFERENCE) --target $(REFERENCE)/transformers5 'transformers>=5,<6'
	touch $@

$(LLAMA_CPP)/bin/llama-server:
	micromamba create --quiet --yes --prefix $(abspath $(LLAMA_CPP)) --override-channels -c conda-forge 'llama.cpp=*=cpu*'

# The peers cannot share an environment with us, or with each other.
PEERS_trl := 'trl>=1.20,<2' peft
PEERS_llmcompressor := 'llmcompressor==0.15.*'

.venv-trl/.installed .venv-llmcompressor/.installed: .venv-%/.installed: | $(VENV)/bin/uv
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet torch==2.13.0
	$(INSTALL) --python .venv-$* $(PEERS_$*)
	touch $@

# On a GPU machine, install Paddle's GPU build in this one afterwards.
.venv-paddleformers/.installed: | $(VENV)/bin/uv
	$(PYTHON) -m venv .venv-paddleformers
	$(INSTALL) --python .venv-paddleformers paddleformers==1.2.0 'paddlepaddle>=3.3,<3.4'
	touch $@

PADDLE = $(abspath $(wildcard $(VENV)/lib/*/site-packages/paddle))
DEVICE_OBJECTS := $(patsubst tests/device/plugin/%.cc,$(DEVICE)/%.o,$(wildcard tests/device/plugin/*.cc))

$(DEVICE)/%.o: tests/device/plugin/%.cc $(wildcard tests/device/plugin/*.h) | $(VENV)/.installed
	mkdir -p $(@D)
	$(CXX) -c -fPIC -std=c++17 -O1 -w -I$(PADDLE)/include -I$(PADDLE)/include/third_party $< -o $@

$(DEVICE)/plugin/stand_in.so: $(DEVICE_OBJECTS)
	mkdir -p $(@D)
	$(CXX) -shared $^ -L$(PADDLE)/libs -l:libphi_core.so -l:libcommon.so -Wl,-rpath,$(PADDLE)/libs -o $@
