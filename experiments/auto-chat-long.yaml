# `auto` on a chat model's answers in conversations.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 128
measures: [rouge, entailment, diversity]
entailment_model: cross-encoder/nli-MiniLM2-L6-H768
data:
  - {path: held-out/mtrag.jsonl, limit: 30}
systems: [plain, adacad, auto]
