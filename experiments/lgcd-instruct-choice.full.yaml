# Full size. NOT RUN: it has only been checked for validity.
# LGCD, tables 2 and 3, on an instruction-tuned model: MMLU and TruthfulQA.
model: hfl/llama-3-chinese-8b-instruct
chat: true
also_against: control
together: true
data:
  - {path: data/mmlu-en.jsonl, by_letter: true}
  - data/truthfulqa-en.jsonl
  - {path: data/mmlu-zh.jsonl, by_letter: true}
  - data/truthfulqa-zh.jsonl
  - {path: data/mmlu-zh.jsonl, name: mmlu-zh-5-shot, examples: data/mmlu-zh.jsonl, by_letter: true}
  - {path: data/truthfulqa-zh.jsonl, name: truthfulqa-zh-5-shot, examples: data/truthfulqa-zh.jsonl}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: meta-llama/Meta-Llama-3-8B-Instruct}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: slerp, merge: {method: slerp, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: control, method: "lgcd:base=self"}
