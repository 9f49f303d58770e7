# AdaCAD, table 1: six question sets, zero-shot and greedy.
model: HuggingFaceTB/SmolLM2-360M
limit: 150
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
