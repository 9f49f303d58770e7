# Full size. NOT RUN: it has only been checked for validity.
# Not in the LGCD paper, on an instruction-tuned model: closed-book recall.
model: hfl/llama-3-chinese-8b-instruct
no_context: true
also_against: control
together: true
data:
  - data/triviaqa.jsonl
  - data/popqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: base, model: meta-llama/Meta-Llama-3-8B-Instruct}
  - {name: dola, method: dola, repetition_penalty: 1.2}
  - {name: ties, merge: {method: ties, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: slerp, merge: {method: slerp, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: control, method: "lgcd:base=self"}
