# Not in the LGCD paper, on an instruction-tuned model: the likelihood of held-out text.
model: HuggingFaceTB/SmolLM2-360M-Instruct
dtype: bfloat16
also_against: control
together: true
data:
  - {path: data/wikipedia-de.jsonl, name: german-text, skip: 600, limit: 50, text_chars: 250}
  - {path: data/wikinews.jsonl, name: english-text, columns: {text: reference, prompt: ""}, limit: 50, text_chars: 250}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-360M}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: HuggingFaceTB/SmolLM2-360M}}
  - {name: slerp, merge: {method: slerp, base: HuggingFaceTB/SmolLM2-360M}}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-360M"}
  - {name: control, method: "lgcd:base=self"}
