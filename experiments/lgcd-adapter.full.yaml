# Full size. NOT RUN: it has only been checked for validity.
# LGCD, appendix A.3: the adapter's scope and rank.
model: DiscoResearch/Llama3-DiscoLeo-Instruct-8B-v0.1
chat: true
by_letter: true
also_against: lgcd
together: true
data:
  - data/mmlu-de.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: scope qv, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,scope=qv"}
  - {name: scope all, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,scope=all"}
  - {name: rank 8, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,rank=8"}
  - {name: rank 128, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,rank=128"}
  - {name: rank full, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,rank=full"}
