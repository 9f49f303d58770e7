# LGCD, appendix A.12, on an instruction-tuned model: tasks that need no knowledge.
model: HuggingFaceTB/SmolLM2-360M-Instruct
limit: 150
chat: false
also_against: control
together: true
data:
  - data/xstorycloze-en.jsonl
  - data/xnli-en.jsonl
  - data/pawsx-de.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-360M"}
  - {name: control, method: "lgcd:base=self"}
