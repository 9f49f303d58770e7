# Full size. NOT RUN: it has only been checked for validity.
# Contrastive Decoding, ablation: the sizes of expert and amateur.
beams: 5
max_tokens: 256
min_tokens: 256
together: true
data:
  - data/wikitext.jsonl
systems:
  - name: xl against small
    model: openai-community/gpt2-xl
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: xl against medium
    model: openai-community/gpt2-xl
    method: "cd:amateur=openai-community/gpt2-medium,amateur_temperature=0.5,amateur_window=1"
  - name: xl against large
    model: openai-community/gpt2-xl
    method: "cd:amateur=openai-community/gpt2-large,amateur_temperature=0.5,amateur_window=1"
  - name: xl against xl
    model: openai-community/gpt2-xl
    method: "cd:amateur=openai-community/gpt2-xl,amateur_temperature=0.5,amateur_window=1"
  - name: large against small
    model: openai-community/gpt2-large
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: large against medium
    model: openai-community/gpt2-large
    method: "cd:amateur=openai-community/gpt2-medium,amateur_temperature=0.5,amateur_window=1"
  - name: large against large
    model: openai-community/gpt2-large
    method: "cd:amateur=openai-community/gpt2-large,amateur_temperature=0.5,amateur_window=1"
  - name: large against xl
    model: openai-community/gpt2-large
    method: "cd:amateur=openai-community/gpt2-xl,amateur_temperature=0.5,amateur_window=1"
  - name: medium against small
    model: openai-community/gpt2-medium
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: medium against medium
    model: openai-community/gpt2-medium
    method: "cd:amateur=openai-community/gpt2-medium,amateur_temperature=0.5,amateur_window=1"
  - name: medium against large
    model: openai-community/gpt2-medium
    method: "cd:amateur=openai-community/gpt2-large,amateur_temperature=0.5,amateur_window=1"
  - name: medium against xl
    model: openai-community/gpt2-medium
    method: "cd:amateur=openai-community/gpt2-xl,amateur_temperature=0.5,amateur_window=1"
  - name: small against small
    model: openai-community/gpt2
    method: "cd:amateur=openai-community/gpt2,amateur_temperature=0.5,amateur_window=1"
  - name: small against medium
    model: openai-community/gpt2
    method: "cd:amateur=openai-community/gpt2-medium,amateur_temperature=0.5,amateur_window=1"
  - name: small against large
    model: openai-community/gpt2
    method: "cd:amateur=openai-community/gpt2-large,amateur_temperature=0.5,amateur_window=1"
  - name: small against xl
    model: openai-community/gpt2
    method: "cd:amateur=openai-community/gpt2-xl,amateur_temperature=0.5,amateur_window=1"
