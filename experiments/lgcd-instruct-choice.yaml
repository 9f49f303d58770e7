# LGCD, tables 2 and 3, on an instruction-tuned model: MMLU and TruthfulQA.
model: HuggingFaceTB/SmolLM2-360M-Instruct
dtype: bfloat16
limit: 150
chat: false
also_against: control
shuffle: true
together: true
data:
  - data/mmlu-en.jsonl
  - data/mmlu-de.jsonl
  - data/truthfulqa-en.jsonl
  - data/truthfulqa-de.jsonl
  - {path: data/truthfulqa-en.jsonl, name: truthfulqa-en-5-shot, examples: data/truthfulqa-en.jsonl}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-360M}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: HuggingFaceTB/SmolLM2-360M}}
  - {name: slerp, merge: {method: slerp, base: HuggingFaceTB/SmolLM2-360M}}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-360M"}
  - {name: control, method: "lgcd:base=self"}
