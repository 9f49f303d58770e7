# Contrastive Decoding, main table: continuations of 32-word prompts.
model: openai-community/gpt2-large
limit: 50
max_tokens: 64
min_tokens: 64
mauve_model: openai-community/gpt2
also_against: cd
together: true
data:
  - data/wikitext.jsonl
  - data/wikinews.jsonl
  - {path: data/stories.jsonl, shuffle: true}
systems:
  - {name: greedy, method: plain}
  - {name: nucleus, method: plain, temperature: 1, top_p: 0.95}
  - contrastive-search
  - {name: cd, beams: 5, method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"}
