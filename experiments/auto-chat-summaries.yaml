# `auto` on a chat model's summaries.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 96
template: summary-short
measures: [rouge, entailment, diversity]
data:
  - {path: held-out/xsum.jsonl, limit: 20}
systems: [plain, adacad, auto]
