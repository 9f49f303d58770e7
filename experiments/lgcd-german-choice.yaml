# LGCD, tables 2 and 3, on a model adapted to German: MMLU and TruthfulQA.
model: ./german-135m
limit: 150
also_against: control
shuffle: true
together: true
data:
  - data/mmlu-en.jsonl
  - data/mmlu-de.jsonl
  - data/truthfulqa-en.jsonl
  - data/truthfulqa-de.jsonl
  - {path: data/truthfulqa-de.jsonl, name: truthfulqa-de-5-shot, examples: data/truthfulqa-de.jsonl}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-135M}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: HuggingFaceTB/SmolLM2-135M}}
  - {name: slerp, merge: {method: slerp, base: HuggingFaceTB/SmolLM2-135M}}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: control, method: "lgcd:base=self"}
