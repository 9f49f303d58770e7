# LGCD, appendix A.12, on a model adapted to German: tasks that need no knowledge.
model: ./german-135m
limit: 150
also_against: control
together: true
data:
  - data/xstorycloze-en.jsonl
  - data/xnli-de.jsonl
  - data/pawsx-de.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: control, method: "lgcd:base=self"}
