# AdaCAD, table 5: CAD's weight is the one with the best match on the tuning rows, and is reported on the others.
model: HuggingFaceTB/SmolLM2-360M
limit: 150
also_against: adacad
measures: [substring]
max_tokens: 32
together: true
data:
  - {path: data/nq.jsonl, name: nq-tuning, skip: 150}
  - data/nq.jsonl
systems:
  - plain
  - "cad:alpha=0.25"
  - "cad:alpha=0.5"
  - "cad:alpha=0.75"
  - cad
  - adacad
