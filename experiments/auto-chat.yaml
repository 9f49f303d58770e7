# `auto` on a chat model.
model: HuggingFaceTB/SmolLM2-360M-Instruct
limit: 150
also_against: adacad
measures: [match, substring]
max_tokens: 256
together: true
data:
  - data/nq-swap.jsonl
  - data/nq.jsonl
systems: [plain, adacad, auto]
