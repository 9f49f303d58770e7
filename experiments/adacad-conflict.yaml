# AdaCAD, tables 3 and 4: contexts that conflict with the model's memory, and contexts that agree with it.
# nq-agree.jsonl is `counterpoint build agree data/nq-swap.jsonl` with this model.
model: HuggingFaceTB/SmolLM2-360M
limit: 150
also_against: adacad
measures: [substring]
max_tokens: 32
together: true
data:
  - data/nq-swap.jsonl
  - nq-agree.jsonl
systems: [plain, cad, coiecd, adacad]
