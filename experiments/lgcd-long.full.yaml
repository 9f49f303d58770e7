# Full size. NOT RUN: it has only been checked for validity.
# LGCD, section 5.3: long answers with no context, a judge's preference and the entities that it finds.
model: DiscoResearch/Llama3-DiscoLeo-Instruct-8B-v0.1
task: long
no_context: true
temperature: 0.7
top_p: 0.9
measures: [match, judge, facts, entities]
# The paper's judge is GPT-4o. Name its endpoint with --judge-url.
judge_url: http://127.0.0.1:8719/v1
judge_model: gpt-4o
together: true
data:
  - data/triviaqa.jsonl
systems:
  - {name: adapted, method: plain}
  - {name: lgcd, method: "lgcd:base=meta-llama/Meta-Llama-3-8B-Instruct,threshold=0.8"}
  - {name: control, method: "lgcd:base=self,threshold=0.8"}
