# Runs in a work folder, where `data` links to the data folder. `make experiments` at the top sets that up.
HERE := $(dir $(firstword $(MAKEFILE_LIST)))
COUNTERPOINT := $(BIN)/counterpoint
SMALL := HuggingFaceTB/SmolLM2
CONFIGURED := $(basename $(notdir $(sort $(wildcard $(HERE)*.yaml))))
TABLES ?= $(CONFIGURED) lgcd-speed auto-speed citations citations-larger checking checking-larger tune-context
GERMAN := $(filter lgcd-german-%,$(CONFIGURED)) lgcd-adapter lgcd-gate lgcd-speed calibrated-german combined
# Without the last results.json, the report holds this table alone. The predictions are kept.
EVAL = rm -f $*/results.json && $(COUNTERPOINT) eval --config $< --output $* --retry-errors
PUBLISH = cp $*/summary.md $(HERE)results/$*.md && touch $@
NEWS = $(BIN)/python -X utf8 -c "import json, sys; \
	print(*(row['prompt'] + row['reference'] for row in map(json.loads, sys.stdin)), sep='\n\n')"
CALIBRATE = $(COUNTERPOINT) extract --base $(SMALL)-135M --calibrate news.txt --check held-out-news.txt \
	--output $@-adapter --overwrite
KEEP = > $(@:.done=.$1) && cp $(@:.done=.$1) $(HERE)results/ && touch $@
HELD_OUT := nq-swap squad-swap nq triviaqa hotpot-retrieved squad2 xquad-de xquad-es xquad-zh xquad-ar mtrag xsum
THRESHOLDS := 0.2 0.4 0.6 0.8 0.9 adaptive

# One table takes all cores, and some depend on the clock.
.NOTPARALLEL:
.DELETE_ON_ERROR:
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

held-out:
	rm -rf $@.part && mkdir $@.part
	for name in $(HELD_OUT); do $(BIN)/python $(HERE)held_out.py < data/$$name.jsonl > $@.part/$$name.jsonl || exit; done
	$(COUNTERPOINT) build irrelevant $@.part/triviaqa.jsonl --output $@.part/irrelevant.jsonl
	mv $@.part $@

$(addsuffix .done,$(filter auto-chat%,$(CONFIGURED))): | held-out

news.txt:
	tail -n +51 data/wikinews.jsonl | $(NEWS) > $@

held-out-news.txt:
	head -n 50 data/wikinews.jsonl | $(NEWS) > $@

instruct-calibration: ADAPTER := --adapted $(SMALL)-135M-Instruct
# This rank gives no more weights than the default adapter has.
wide-calibration: ADAPTER := --adapted $(SMALL)-135M-Instruct --scope all --rank 19
german-calibration: ADAPTER := --adapted ./german-135m
german-calibration: | german-135m
instruct-calibration wide-calibration german-calibration: | news.txt held-out-news.txt
	$(CALIBRATE) $(ADAPTER) > $@
	cp $@ $(HERE)results/$@.txt

calibrated-instruct.done: | instruct-calibration wide-calibration
calibrated-german.done: | german-calibration

forgetful/spec.txt:
	$(BIN)/python $(HERE)forgetting_pair.py data forgetful

old.txt:
	head -n 4 data/wikinews.jsonl | $(NEWS) > $@

new.txt: | forgetful/spec.txt
	head -n 25 forgetful/development/new.jsonl | $(subst reference,continuation,$(NEWS)) > $@

forgetful-check: TEXTS := --output recall --check-new new.txt
forgetful-calibration: TEXTS := --output calibrated --calibrate news.txt --steps 40
forgetful-check forgetful-calibration: | forgetful/spec.txt old.txt new.txt news.txt
	$(COUNTERPOINT) extract --base forgetful/base --adapted forgetful/adapted --check old.txt $(TEXTS) --overwrite > $@
	cp $@ $(HERE)results/$@.txt

lgcd-forgetting.done: %.done: $(HERE)%.yaml | forgetful-check forgetful-calibration
	$(EVAL)
	$(BIN)/python $(HERE)forgetting_plot.py $*/results.json $(HERE)../docs/forgetting.svg
	$(PUBLISH)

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
		$(THRESHOLDS:%=--method lgcd:base=$(SMALL)-135M,threshold=%) $(call KEEP,json)

auto-speed.done:
	$(COUNTERPOINT) bench data/nq.jsonl --model $(SMALL)-360M --requests 8 --max-tokens 16 --json \
		--method adacad --method auto $(call KEEP,json)

citations.done:
	$(BIN)/python $(HERE)../benchmarks/citations.py data/nq.jsonl $(call KEEP,txt)

citations-larger.done:
	$(BIN)/python $(HERE)../benchmarks/citations.py data/nq.jsonl --model $(SMALL)-360M-Instruct --rows 80 \
		--doubled 0 $(call KEEP,txt)

# The same few answers on both models.
checking-larger.done:
	for size in 360M 1.7B; do echo $$size; $(BIN)/python $(HERE)../benchmarks/checking.py data checking-readings sentences \
		--groups 1 --model $(SMALL)-$$size-Instruct || exit; done $(call KEEP,txt)

checking.done:
	$(BIN)/python $(HERE)../benchmarks/checking.py data checking-readings $(call KEEP,txt)

# The rows after these are those on which `auto` was developed.
tune-context.done:
	head -n 150 data/nq-swap.jsonl > nq-swap-150.jsonl
	$(COUNTERPOINT) tune nq-swap-150.jsonl --model $(SMALL)-360M --minutes 60 $(call KEEP,txt)
