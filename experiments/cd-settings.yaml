# Contrastive Decoding, ablations: one setting changed at a time.
model: openai-community/gpt2-medium
limit: 50
max_tokens: 128
min_tokens: 128
mauve_model: openai-community/gpt2
baseline: cd
together: true
data:
  - data/wikitext.jsonl
systems:
  - {name: greedy, method: plain}
  - {name: cd, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"}
  - {name: temperature 1, method: "cd:amateur=openai-community/gpt2,amateur_temperature=1,amateur_window=1"}
  - {name: temperature 1.5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=1.5,amateur_window=1"}
  - {name: window 8, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=8"}
  - {name: whole prompt, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=all"}
  - {name: plausibility 0.5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1,plausibility=0.5"}
  - {name: plausibility 0.01, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1,plausibility=0.01"}
  - {name: no mask, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1,plausibility=0"}
