# Full size. NOT RUN: it has only been checked for validity.
# LGCD, appendix A.12, on an instruction-tuned model: tasks that need no knowledge.
model: hfl/llama-3-chinese-8b-instruct
chat: true
also_against: control
together: true
data:
  - data/xstorycloze-zh.jsonl
  - path: data/xnli-zh.jsonl
    template: "{question}\nHow does the second sentence relate to the first: entailment, neutral or contradiction?\nAnswer:"
  - path: data/pawsx-zh.jsonl
    template: "{question}\nIs the second sentence a paraphrase of the first, or not a paraphrase?\nThe second is:"
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct"}
  - {name: control, method: "lgcd:base=self"}
