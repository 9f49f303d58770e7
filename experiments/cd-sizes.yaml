# Contrastive Decoding, ablation: the sizes of expert and amateur.
limit: 50
max_tokens: 64
min_tokens: 64
mauve_model: openai-community/gpt2
together: true
data:
  - data/wikitext.jsonl
systems:
  - name: large against small
    model: openai-community/gpt2-large
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: large against medium
    model: openai-community/gpt2-large
    method: "cd:amateur=openai-community/gpt2-medium,amateur_temperature=0.5,amateur_window=1"
  - name: medium against small
    model: openai-community/gpt2-medium
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: small against small
    model: openai-community/gpt2
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: small against medium
    model: openai-community/gpt2
    method: "cd:amateur=openai-community/gpt2-medium,amateur_temperature=0.5,amateur_window=1"
