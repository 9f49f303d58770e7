# Runs in a work folder, where `data` links to the data folder. `make experiments` at the top sets that up.
HERE := $(dir $(firstword $(MAKEFILE_LIST)))
COUNTERPOINT := $(BIN)/counterpoint
SMALL := HuggingFaceTB/SmolLM2
CONFIGURED := $(basename $(notdir $(filter-out %.full.yaml,$(sort $(wildcard $(HERE)*.yaml)))))
TABLES ?= $(CONFIGURED) lgcd-speed
GERMAN := $(filter lgcd-german-%,$(CONFIGURED)) lgcd-adapter lgcd-gate lgcd-speed
EVAL = $(COUNTERPOINT) eval --config $< --output $* --retry-errors
PUBLISH = cp $*/summary.md $(HERE)results/$*.md && touch $@
THRESHOLDS := 0.2 0.4 0.6 0.8 0.9 adaptive

# One table takes all cores, and one is a timing.
.NOTPARALLEL:
.PHONY: tables
tables: $(TABLES:=.done)

# An unfinished evaluation goes on from its saved predictions.
%.done: $(HERE)%.yaml
	$(EVAL)
	$(PUBLISH)

$(GERMAN:=.done): | german-135m

german-135m:
	$(BIN)/python $(HERE)adapt_to_german.py data/wikipedia-de.jsonl $@

nq-agree.jsonl:
	$(COUNTERPOINT) build agree data/nq-swap.jsonl --model $(SMALL)-360M --output $@

irrelevant.jsonl:
	$(COUNTERPOINT) build irrelevant data/triviaqa.jsonl --output $@

auto-irrelevant.done: | irrelevant.jsonl

# These two start from a copy of table 1's folder, whose predictions they share.
adacad-conflict.done adacad-tuned.done: %.done: $(HERE)%.yaml | adacad-qa.done
	test -d $* || cp -R adacad-qa $*
	$(EVAL)
	$(PUBLISH)

adacad-conflict.done: | nq-agree.jsonl

lgcd-long.done: %.done: $(HERE)%.yaml
	$(COUNTERPOINT) serve --model $(SMALL)-360M-Instruct --method plain --port 8719 --max-tokens 400 & \
	trap "kill $$!" EXIT; \
	curl --fail --silent --retry 150 --retry-delay 2 --retry-connrefused http://127.0.0.1:8719/health && $(EVAL)
	$(PUBLISH)

lgcd-speed.done:
	$(COUNTERPOINT) bench data/wikinews.jsonl --model ./german-135m --requests 3 --json --method plain --method dola \
		$(THRESHOLDS:%=--method lgcd:base=$(SMALL)-135M,threshold=%) > lgcd-speed.json
	cp lgcd-speed.json $(HERE)results/ && touch $@
