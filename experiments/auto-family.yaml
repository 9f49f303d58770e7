# `auto` on another family of models.
model: EleutherAI/pythia-410m
limit: 150
also_against: adacad
measures: [match, substring]
together: true
data:
  - data/nq-swap.jsonl
  - data/nq.jsonl
systems: [plain, adacad, auto]
