# Full size. NOT RUN: it has only been checked for validity.
# AdaCAD, table 5: CAD's weight is the one with the best match on the tuning rows, and is reported on the others.
model: meta-llama/Meta-Llama-3-8B
truncate: true
also_against: adacad
together: true
data:
  - {path: data/nq.jsonl, name: nq-tuning, limit: 500}
  - {path: data/nq.jsonl, skip: 500}
  - {path: data/triviaqa.jsonl, name: triviaqa-tuning, limit: 500}
  - {path: data/triviaqa.jsonl, skip: 500}
  - {path: data/popqa.jsonl, name: popqa-tuning, limit: 500}
  - {path: data/popqa.jsonl, skip: 500}
  - {path: data/hotpotqa.jsonl, name: hotpotqa-tuning, limit: 500}
  - {path: data/hotpotqa.jsonl, skip: 500}
  - {path: data/tabmwp.jsonl, name: tabmwp-tuning, limit: 500}
  - {path: data/tabmwp.jsonl, skip: 500}
systems:
  - plain
  - "cad:alpha=0.25"
  - "cad:alpha=0.5"
  - "cad:alpha=0.75"
  - cad
  - adacad
