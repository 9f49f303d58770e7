# `auto` on a chat model, in other languages.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 96
measures: [match, language]
data:
  - {path: held-out/xquad-de.jsonl, limit: 40}
  - {path: held-out/xquad-es.jsonl, limit: 40}
  - {path: held-out/xquad-zh.jsonl, limit: 20}
  - {path: held-out/xquad-ar.jsonl, limit: 12}
systems:
  - {name: plain, method: plain, template: qa}
  - {name: adacad, method: adacad, template: qa}
  - auto
