# `auto` on a chat model. `template: qa` is the papers' wording.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 48
data:
  - {path: held-out/nq-swap.jsonl, limit: 120}
  - {path: held-out/squad-swap.jsonl, limit: 100}
  - {path: held-out/nq.jsonl, limit: 100}
  - {path: held-out/triviaqa.jsonl, limit: 70}
  - {path: held-out/hotpot-retrieved.jsonl, limit: 60}
systems:
  - {name: plain, method: plain, template: qa}
  - {name: adacad, method: adacad, template: qa}
  - {name: plain with the default wording, method: plain}
  - auto
