# Full size. NOT RUN: it has only been checked for validity.
# AdaCAD, tables 3 and 4: contexts that conflict with the model's memory, and contexts that agree with it.
# nq-agree.jsonl is `counterpoint build agree data/nq-swap.jsonl` with this model.
model: meta-llama/Meta-Llama-3-70B
limit: 500
device_map: auto
truncate: true
also_against: adacad
together: true
data:
  - data/nq-swap.jsonl
  - nq-agree.jsonl
systems: [plain, cad, coiecd, adacad]
