# Full size. NOT RUN: it has only been checked for validity.
# LGCD, appendix A.12, on an instruction-tuned model: tasks that need no knowledge.
model: hfl/llama-3-chinese-8b-instruct
chat: true
also_against: control
together: true
data:
  - data/xstorycloze-zh.jsonl
  - data/xnli-zh.jsonl
  - data/pawsx-zh.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: control, method: "lgcd:base=self"}
