# LGCD, section 5.3: long answers with no context, a judge's preference and the entities that it finds.
model: HuggingFaceTB/SmolLM2-360M-Instruct
limit: 50
task: long
no_context: true
temperature: 0.7
top_p: 0.9
max_tokens: 96
measures: [substring, judge, entities]
judge_url: http://127.0.0.1:8719/v1
judge_model: HuggingFaceTB/SmolLM2-360M-Instruct
judge_schema: true
judge_workers: 16
shuffle: true
together: true
data:
  - data/triviaqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=HuggingFaceTB/SmolLM2-360M,threshold=0.8"}
  - {name: control, method: "lgcd:base=self,threshold=0.8"}
