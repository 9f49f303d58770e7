# LGCD, figure 4 and appendices A.11 and A.15: the threshold and the mask.
model: ./german-135m
limit: 300
no_context: true
max_tokens: 16
also_against: lgcd
shuffle: true
measures: [substring]
together: true
data:
  - data/triviaqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: threshold 0.2, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,threshold=0.2"}
  - {name: threshold 0.4, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,threshold=0.4"}
  - {name: threshold 0.6, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,threshold=0.6"}
  - {name: threshold 0.8, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,threshold=0.8"}
  - {name: threshold adaptive, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,threshold=adaptive"}
  - {name: plausibility mask, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,plausibility=0.1"}
