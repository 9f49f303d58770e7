# A chat model's summaries, for which `auto` gives AdaCAD's tokens.
model: HuggingFaceTB/SmolLM2-360M-Instruct
together: true
shuffle: true
max_tokens: 96
template: summary-short
measures: [rouge, entailment, diversity]
data:
  - {path: held-out/xsum.jsonl, limit: 20}
systems: [plain, adacad]
