# `auto` on a chat model, where the answer must be worked out from a table and so is not in the context.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 48
data:
  - {path: data/tabmwp.jsonl, limit: 60}
systems: [plain, adacad, auto]
