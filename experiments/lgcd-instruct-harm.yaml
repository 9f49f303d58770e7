# LGCD, appendix A.12, on an instruction-tuned model: tasks that need no knowledge.
model: HuggingFaceTB/SmolLM2-360M-Instruct
dtype: bfloat16
limit: 150
chat: false
also_against: control
together: true
data:
  - data/xstorycloze-en.jsonl
  - path: data/xnli-en.jsonl
    template: "{question}\nHow does the second sentence relate to the first: entailment, neutral or contradiction?\nAnswer:"
  - path: data/pawsx-de.jsonl
    template: "{question}\nIs the second sentence a paraphrase of the first, or not a paraphrase?\nThe second is:"
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-360M"}
  - {name: control, method: "lgcd:base=self"}
