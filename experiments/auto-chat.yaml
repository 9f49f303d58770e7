# `auto` on a chat model. The last system has the wording that matched most answers on the other half of the rows.
model: HuggingFaceTB/SmolLM2-360M-Instruct
also_against: adacad
together: true
shuffle: true
max_tokens: 48
data:
  - held-out/nq-swap.jsonl
  - {path: held-out/squad-swap.jsonl, limit: 100}
  - {path: held-out/nq.jsonl, limit: 70}
  - {path: held-out/triviaqa.jsonl, limit: 70}
  - {path: held-out/hotpot-retrieved.jsonl, limit: 80}
systems:
  - plain
  - adacad
  - auto
  - name: plain, reworded
    method: plain
    template: "{context}\n\nAccording to the text above, {question}"
