# Full size. NOT RUN: it has only been checked for validity.
# LGCD, tables 2 and 3, on a model adapted to German: MMLU and TruthfulQA.
model: DiscoResearch/Llama3-DiscoLeo-Instruct-8B-v0.1
chat: true
also_against: control
together: true
data:
  - {path: data/mmlu-en.jsonl, by_letter: true}
  - data/truthfulqa-en.jsonl
  - {path: data/mmlu-de.jsonl, by_letter: true}
  - data/truthfulqa-de.jsonl
  - {path: data/mmlu-de.jsonl, name: mmlu-de-5-shot, examples: data/mmlu-de.jsonl, by_letter: true}
  - {path: data/truthfulqa-de.jsonl, name: truthfulqa-de-5-shot, examples: data/truthfulqa-de.jsonl}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: meta-llama/Meta-Llama-3-8B-Instruct}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: slerp, merge: {method: slerp, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: control, method: "lgcd:base=self"}
