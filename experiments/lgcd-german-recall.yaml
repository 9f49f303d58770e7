# Not in the LGCD paper, on a model adapted to German: closed-book recall.
model: ./german-135m
limit: 150
no_context: true
max_tokens: 16
also_against: control
shuffle: true
measures: [match, substring]
together: true
data:
  - data/triviaqa.jsonl
  - data/popqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-135M}
  - {name: dola, method: dola, repetition_penalty: 1.2}
  - {name: ties, merge: {method: ties, base: HuggingFaceTB/SmolLM2-135M}}
  - {name: slerp, merge: {method: slerp, base: HuggingFaceTB/SmolLM2-135M}}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: control, method: "lgcd:base=self"}
