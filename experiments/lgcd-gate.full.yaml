# Full size. NOT RUN: it has only been checked for validity.
# LGCD, figure 4 and appendices A.11 and A.15: the threshold and the mask.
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
  - {name: threshold 0.2, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,threshold=0.2"}
  - {name: threshold 0.4, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,threshold=0.4"}
  - {name: threshold 0.6, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,threshold=0.6"}
  - {name: threshold 0.8, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,threshold=0.8"}
  - {name: threshold adaptive, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,threshold=adaptive"}
  - {name: top-100 mask, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct", mask_floor: -20}
  - {name: plausibility mask, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,plausibility=0.1", mask_floor: -20}
