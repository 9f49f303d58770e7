# Not in the paper: long, sampled answers from a chat model, with and without the floor and a mask.
model: HuggingFaceTB/SmolLM2-360M-Instruct
limit: 50
task: long
template: "{context}\nUsing only the references above, answer in a full paragraph: {question} ‖ Answer in a full paragraph: {question}"
temperature: 0.7
measures: [match, substring, diversity]
max_tokens: 128
together: true
data:
  - data/nq-swap.jsonl
systems:
  - plain
  - {name: adacad, method: "adacad:plausibility=0"}
  - {name: "adacad:floor=0.3", method: "adacad:floor=0.3,plausibility=0"}
  - "adacad:plausibility=0.1"
  - "adacad:floor=0.3,plausibility=0.1"
