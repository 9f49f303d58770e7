# Not in the LGCD paper, on a model adapted to German: the likelihood of held-out text.
model: ./german-135m
also_against: control
together: true
data:
  - {path: data/wikipedia-de.jsonl, name: german-text, skip: 600, limit: 50, text_chars: 500}
  - {path: data/wikinews.jsonl, name: english-text, columns: {text: reference, prompt: ""}, limit: 50, text_chars: 500}
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-135M}
  - {name: dola, method: dola}
  - {name: ties, merge: {method: ties, base: HuggingFaceTB/SmolLM2-135M}}
  - {name: slerp, merge: {method: slerp, base: HuggingFaceTB/SmolLM2-135M}}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: control, method: "lgcd:base=self"}
