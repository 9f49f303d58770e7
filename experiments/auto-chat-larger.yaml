# `auto` on a larger chat model.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 48
data:
  - {path: held-out/nq-swap.jsonl, limit: 50}
systems: [plain, adacad, auto]
