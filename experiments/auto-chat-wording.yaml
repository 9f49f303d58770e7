# What the default wording does to the default method.
model: HuggingFaceTB/SmolLM2-360M-Instruct
together: true
shuffle: true
max_tokens: 48
data:
  - {path: held-out/nq-swap.jsonl, limit: 70}
  - {path: held-out/nq.jsonl, limit: 70}
systems:
  - {name: adacad, method: adacad, template: qa}
  - {name: adacad with the default wording, method: adacad}
