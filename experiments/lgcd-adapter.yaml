# LGCD, appendix A.3: the adapter's scope and rank.
model: ./german-135m
also_against: lgcd
together: true
data:
  - {path: data/wikinews.jsonl, name: english-text, columns: {text: reference, prompt: ""}, limit: 50, text_chars: 500}
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M"}
  - {name: scope qv, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,scope=qv"}
  - {name: scope all, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,scope=all"}
  - {name: rank 8, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,rank=8"}
  - {name: rank 128, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,rank=128"}
  - {name: rank full, method: "lgcd:base=HuggingFaceTB/SmolLM2-135M,rank=full"}
