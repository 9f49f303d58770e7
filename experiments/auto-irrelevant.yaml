# `auto` where each question has another's context.
model: HuggingFaceTB/SmolLM2-360M
limit: 150
also_against: adacad
measures: [match, substring]
together: true
data:
  - irrelevant.jsonl
systems: [plain, adacad, auto]
