# Full size. NOT RUN: it has only been checked for validity.
# AdaCAD, table 1: six question sets, zero-shot and greedy.
model: meta-llama/Meta-Llama-3-8B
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
