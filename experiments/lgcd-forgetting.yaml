# Not in the LGCD paper, on the pair that forgetting_pair.py makes: facts recalled, and the loss in Indonesian.
# With alpha=1, the rule is a weighted mean of log-probabilities. At beta=0.5263, which is 1/1.9, it picks the
# published rule's tokens and does not sharpen, so its loss can be set beside a model's. At beta=1 it is the adapter alone.
model: forgetful/adapted
together: true
group_by: asked_in
also_against: [slerp 0.6, slerp 0.75, full rank]
max_tokens: 6
stop: [".", "\n"]
data:
  - forgetful/facts.jsonl
  - {path: forgetful/new.jsonl, task: likelihood}
systems:
  - {name: fine-tune, method: plain}
  - {name: base, model: forgetful/base}
  - {name: mix, method: "lgcd:base=forgetful/base,rank=full,threshold=1,mix=0.5"}
  - {name: mix 0.75, method: "lgcd:base=forgetful/base,rank=full,threshold=1,mix=0.75"}
  - {name: gated mix, method: "lgcd:base=forgetful/base,rank=full,mix=0.5"}
  - {name: full rank, method: "lgcd:base=forgetful/base,rank=full,alpha=1,beta=0.5263"}
  - {name: published, method: "lgcd:adapter=recall"}
  - {name: rank 32, method: "lgcd:adapter=recall,alpha=1,beta=0.5263"}
  - {name: calibrated, method: "lgcd:adapter=calibrated,alpha=1,beta=0.5263"}
  - {name: calibrated mix, method: "lgcd:adapter=calibrated,threshold=1,mix=0.5"}
  - {name: adapter added, method: "lgcd:adapter=recall,threshold=1,alpha=1,candidates=49152"}
  - {name: slerp 0.4, merge: {method: slerp, base: forgetful/base, weight: 0.4}}
  - {name: slerp 0.6, merge: {method: slerp, base: forgetful/base, weight: 0.6}}
  - {name: slerp 0.75, merge: {method: slerp, base: forgetful/base, weight: 0.75}}
  - {name: slerp 0.9, merge: {method: slerp, base: forgetful/base, weight: 0.9}}
  - {name: ties 0.5, merge: {method: ties, base: forgetful/base, weight: 0.5}}
  - {name: ties 0.75, merge: {method: ties, base: forgetful/base, weight: 0.75}}
  - {name: ties 1, merge: {method: ties, base: forgetful/base, weight: 1}}
