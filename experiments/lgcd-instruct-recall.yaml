# Not in the LGCD paper, on an instruction-tuned model: closed-book recall.
# It needs its chat template: without it, the model ends 145 of 150 triviaqa answers before their first word.
model: HuggingFaceTB/SmolLM2-360M-Instruct
limit: 150
no_context: true
max_tokens: 32
also_against: control
shuffle: true
measures: [match, substring]
together: true
data:
  - data/triviaqa.jsonl
  - data/popqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-360M}
  - {name: dola, method: dola, repetition_penalty: 1.2}
  - {name: ties, merge: {method: ties, base: HuggingFaceTB/SmolLM2-360M}}
  - {name: slerp, merge: {method: slerp, base: HuggingFaceTB/SmolLM2-360M}}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-360M"}
  - {name: control, method: "lgcd:base=self"}
