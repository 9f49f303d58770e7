# `auto` on a chat model's answers in conversations.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 128
measures: [rouge, entailment, diversity]
data:
  - {path: held-out/mtrag.jsonl, limit: 14}
systems:
  - {name: plain, method: plain, template: qa}
  - {name: adacad, method: adacad, template: qa}
  - {name: plain with the default wording, method: plain}
  - auto
