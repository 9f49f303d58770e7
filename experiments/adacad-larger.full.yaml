# Full size. NOT RUN: it has only been checked for validity.
# AdaCAD, table 1 on a larger model.
model: meta-llama/Meta-Llama-3-70B
device_map: auto
truncate: true
also_against: adacad
together: true
data:
  - data/nq.jsonl
  - data/nq-swap.jsonl
  - data/triviaqa.jsonl
  - data/popqa.jsonl
  - data/hotpotqa.jsonl
  - data/tabmwp.jsonl
systems: [plain, cad, coiecd, confcd, adacad, arr]
