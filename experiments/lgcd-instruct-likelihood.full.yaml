# Full size. NOT RUN: it has only been checked for validity.
# Not in the LGCD paper, on an instruction-tuned model: the likelihood of held-out text.
model: hfl/llama-3-chinese-8b-instruct
also_against: control
together: true
data:
  - data/wikipedia-zh.jsonl
  - {path: data/wikinews.jsonl, name: english-text, columns: {text: reference, prompt: ""}}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: meta-llama/Meta-Llama-3-8B-Instruct}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: slerp, merge: {method: slerp, base: meta-llama/Meta-Llama-3-8B-Instruct}}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: control, method: "lgcd:base=self"}
