# `auto` on six question sets. It was developed on the rows after these.
model: HuggingFaceTB/SmolLM2-360M
limit: 150
also_against: adacad
measures: [match, substring]
together: true
data:
  - data/nq-swap.jsonl
  - data/nq-synth.jsonl
  - data/nq.jsonl
  - data/triviaqa.jsonl
  - {path: data/popqa.jsonl, shuffle: true}
  - {path: data/hotpotqa.jsonl, shuffle: true}
systems: [plain, adacad, auto]
