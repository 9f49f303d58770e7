# AdaCAD, table 1 on a larger model.
model: HuggingFaceTB/SmolLM2-1.7B
dtype: bfloat16
limit: 150
also_against: adacad
measures: [substring]
max_tokens: 32
together: true
data:
  - data/nq-swap.jsonl
systems: [plain, cad, adacad]
