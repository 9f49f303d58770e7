# `auto` on a chat model, where the documents hold no answer.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 48
data:
  - {path: held-out/irrelevant.jsonl, limit: 40}
  - {path: held-out/squad2.jsonl, limit: 40}
systems: [plain, adacad, auto]
