# Full size. NOT RUN: it has only been checked for validity.
# Contrastive Decoding, ablations: one setting changed at a time.
model: openai-community/gpt2-xl
max_tokens: 256
min_tokens: 256
baseline: cd
together: true
data:
  - data/wikitext.jsonl
systems:
  - {name: greedy, method: plain}
  - {name: cd, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"}
  - {name: temperature 1, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=1,amateur_window=1"}
  - {name: temperature 1.5, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=1.5,amateur_window=1"}
  - {name: window 8, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=8"}
  - {name: whole prompt, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5"}
  - {name: plausibility 0.5, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1,plausibility=0.5"}
  - {name: plausibility 0.01, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1,plausibility=0.01"}
  - {name: no mask, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1,plausibility=0"}
