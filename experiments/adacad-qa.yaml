# AdaCAD, table 1: six question sets, zero-shot and greedy.
model: HuggingFaceTB/SmolLM2-360M
limit: 150
also_against: adacad
measures: [substring]
max_tokens: 32
together: true
data:
  - data/nq.jsonl
  - data/nq-swap.jsonl
  - data/triviaqa.jsonl
  - {path: data/popqa.jsonl, shuffle: true}
  - {path: data/hotpotqa.jsonl, shuffle: true}
  - {path: data/tabmwp.jsonl, shuffle: true}
systems: [plain, cad, coiecd, confcd, adacad, arr]
