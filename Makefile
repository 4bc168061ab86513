PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers-installed

.PHONY: install test test-slow lint pytest bench gpu-wheels gpu-check pretrain-bert pretrain-gpt finetune-bert finetune-t5

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	@# Pip would compile everything, on one core. Some packages ship files for newer Pythons, hence the `true`.
	$(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests/|/transformers/models/' .venv/lib src packages || true
	touch $@

$(PEERS): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,peers]"
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --quiet -m "not slow"

test-slow: $(PEERS)
	$(BIN)/pytest --numprocesses 2 --quiet -m slow

bench: $(PEERS)
	$(BIN)/python benchmarks/run.py $(ARGS)

# For a GPU host with no network. ARGS= takes --python, --platform and --freeze.
gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py $(ARGS)

# Uses the active Python, and wheels/ for what that lacks. PARTS= picks some parts; each writes $(OUT)/<part>.json.
PARTS ?= speed smoke tests
OUT ?= runs/gpu-check

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --output $(OUT) $(PARTS) $(ARGS)

# With OFFLINE=1 the demos do the same, and build no .venv. That is the default on a host that wheels/ was carried to.
HAS_TORCH = $(shell $(PYTHON) -c "import importlib.util as u; print(1 if u.find_spec('torch') else '')")
OFFLINE ?= $(if $(wildcard $(INSTALLED)),,$(if $(wildcard wheels),$(HAS_TORCH)))
ifeq ($(OFFLINE),1)
DEMO_NEEDS :=
DEMO_PYTHON := $(PYTHON)
MEGALITH := $(PYTHON) benchmarks/host_python.py -m megalith
else
DEMO_NEEDS := $(INSTALLED)
DEMO_PYTHON := $(BIN)/python
MEGALITH := $(BIN)/megalith
endif

# The demos. CORPUS= and CONFIG= swap in your own, and ARGS= adds overrides. Running one again resumes it.
CORPUS ?= runs/data/stdlib.jsonl
CORPUS_FLAGS ?=
VOCAB_SIZE ?= 4096
# Named after all that shapes it, so that other text never meets an old tokenizer, dataset or run.
TAG = $(basename $(notdir $(firstword $(CORPUS))))-$(shell \
	{ ls -lL $(CORPUS); echo $(VOCAB_SIZE) $(CORPUS_FLAGS); } | cksum | cut -d' ' -f1)
DATA = runs/data/$(TAG)
RUN = runs/$(basename $(notdir $(CONFIG)))-$(TAG)

runs/data/stdlib.jsonl: | $(DEMO_NEEDS)
	mkdir -p $(@D)
	$(DEMO_PYTHON) examples/stdlib_corpus.py $@.partial && mv $@.partial $@

# $(call pretrain,folder,tokenizer type,preprocessing flag,dataset level)
define pretrain
	@test -f $(DATA)/$1/data_text_$4.idx || { set -ex; \
		$(MEGALITH) tokenizer train --input $(CORPUS) $(filter-out %allow-special,$(CORPUS_FLAGS)) --tokenizer-type $2 \
			--vocab-size $(VOCAB_SIZE) --output $(DATA)/$1; \
		$(MEGALITH) preprocess --input $(CORPUS) $(CORPUS_FLAGS) --tokenizer $(DATA)/$1 $3 \
			--output-prefix $(DATA)/$1/data; }
	$(MEGALITH) data inspect $(DATA)/$1/data_text_$4
	$(MEGALITH) train $(CONFIG) megalith.run_dir=$(RUN) megalith.tokenizer.source=$(DATA)/$1 \
		megalith.data.prefixes=$(DATA)/$1/data_text_$4 $(ARGS)
endef

BERT_CONFIG := configs/bert-small-fast.yaml

pretrain-bert: CONFIG ?= $(BERT_CONFIG)
pretrain-bert: $(DEMO_NEEDS) $(wildcard $(CORPUS)) $(filter runs/data/stdlib.jsonl,$(CORPUS))
	$(call pretrain,wordpiece,BertWordPieceLowerCase,--split-sentences,sentence)
	$(MEGALITH) predict $(RUN) --text "Return the number [MASK] items in the list." \
		--text "This method [MASK] called when the file is closed." --text "Raise an [MASK] if it does not exist."

pretrain-gpt: CONFIG ?= configs/gpt-small-fast.yaml
pretrain-gpt: $(DEMO_NEEDS) $(wildcard $(CORPUS)) $(filter runs/data/stdlib.jsonl,$(CORPUS))
	$(call pretrain,bpe,GPT2BPETokenizer,--append-eod,document)
	$(MEGALITH) predict $(RUN) --text "This function returns" --temperature 0.7 --top-k 20 --max-new-tokens 60

LABELLED := runs/data/labelled
# The run of `make pretrain-bert`, which is made first if need be. MODEL= names any other encoder.
MODEL ?= $(RUN)
TUNED = runs/topics-$(notdir $(patsubst %/,%,$(MODEL)))

finetune-bert: CONFIG ?= $(BERT_CONFIG)
finetune-bert: $(DEMO_NEEDS) $(wildcard $(CORPUS)) $(filter runs/data/stdlib.jsonl,$(CORPUS))
	@test $(MODEL) != $(RUN) -o -d $(RUN)/model || $(MAKE) pretrain-bert ARGS=
	$(DEMO_PYTHON) examples/stdlib_labelled.py $(LABELLED)
	$(MEGALITH) train init_from=$(MODEL) data.kind=classification data.train.files=$(LABELLED)/topics.train.csv \
		data.validation.files=$(LABELLED)/topics.dev.csv $(if $(filter $(RUN),$(MODEL)),optimizer.lr=1e-3) \
		run_dir=$(TUNED) $(ARGS)
	$(MEGALITH) test $(TUNED) --input $(LABELLED)/topics.test.csv
	$(MEGALITH) predict $(TUNED) --text "Send the message to the server." --text "Wait until the lock is released."

PAIRS := runs/data/punctuation

finetune-t5: CONFIG ?= configs/t5-finetune.yaml
finetune-t5: $(DEMO_NEEDS)
	$(DEMO_PYTHON) examples/stdlib_pairs.py $(PAIRS)
	$(MEGALITH) train $(CONFIG) data.train.files=$(PAIRS)/train.csv data.validation.files=$(PAIRS)/dev.csv \
		run_dir=runs/t5-finetune $(ARGS)
	$(MEGALITH) predict runs/t5-finetune --input $(PAIRS)/dev.csv --output runs/t5-finetune/dev.jsonl
	$(MEGALITH) eval runs/t5-finetune/dev.jsonl --references $(PAIRS)/dev.csv --metric exact_string_match
