# LGCD with a calibrated adapter, on an instruction-tuned model: closed-book recall.
model: HuggingFaceTB/SmolLM2-135M-Instruct
limit: 150
no_context: true
max_tokens: 32
also_against: lgcd
shuffle: true
measures: [match, substring]
together: true
data:
  - data/triviaqa.jsonl
  - data/popqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: base, model: HuggingFaceTB/SmolLM2-135M}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: calibrated, method: "lgcd:adapter=instruct-calibration-adapter"}
  - {name: control, method: "lgcd:base=self"}
