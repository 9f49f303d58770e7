# Full size. NOT RUN: it has only been checked for validity.
# AdaCAD, table 7: the same on a chat model.
model: meta-llama/Meta-Llama-3-8B-Instruct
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
systems: [plain, cad, adacad]
