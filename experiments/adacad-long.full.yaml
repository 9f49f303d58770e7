# Full size. NOT RUN: it has only been checked for validity.
# Not in the paper: long, sampled answers from a chat model, with and without the floor and a mask.
model: meta-llama/Meta-Llama-3-8B-Instruct
limit: 500
task: long
template: "{context}\nUsing only the references above, answer in a full paragraph: {question} ‖ Answer in a full paragraph: {question}"
temperature: 0.7
measures: [match, entailment, diversity]
truncate: true
together: true
data:
  - data/nq.jsonl
  - data/nq-swap.jsonl
systems:
  - plain
  - adacad
  - "adacad:floor=0.3"
  - "adacad:plausibility=0.1"
  - "adacad:floor=0.3,plausibility=0.1"
