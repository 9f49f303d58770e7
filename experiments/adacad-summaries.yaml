# AdaCAD, table 2 and figure 5: summaries, with and without the floor. `auto` is ours.
model: HuggingFaceTB/SmolLM2-360M
limit: 40
first_line: true
bertscore_model: FacebookAI/roberta-base
entailment_model: cross-encoder/nli-MiniLM2-L6-H768
also_against: adacad
max_tokens: 100
together: true
data:
  - data/cnndm.jsonl
  - {path: data/xsum.jsonl, template: summary-short}
systems:
  - plain
  - "cad:alpha=0.5"
  - "coiecd:alpha=0.5"
  - confcd
  - {name: adacad, method: "adacad:floor=0.3"}
  - {name: adacad without floor, method: "adacad:floor=0"}
  - auto
