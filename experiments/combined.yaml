# AdaCAD with LGCD against each alone, on a model adapted to German.
model: ./german-135m
limit: 150
also_against: [adacad, lgcd]
measures: [match, substring]
together: true
data:
  - data/nq-swap.jsonl
  - data/nq.jsonl
systems:
  - plain
  - adacad
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: both, method: "adacad + lgcd:base=HuggingFaceTB/SmolLM2-135M"}
