# AdaCAD, table 7: the same on a chat model.
model: HuggingFaceTB/SmolLM2-360M-Instruct
limit: 150
also_against: adacad
measures: [substring]
template: qa
max_tokens: 32
together: true
data:
  - data/nq.jsonl
  - data/nq-swap.jsonl
systems: [plain, cad, adacad]
