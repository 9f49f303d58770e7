# Full size. NOT RUN: it has only been checked for validity.
# AdaCAD, table 2 and figure 5: summaries, with and without the floor.
model: meta-llama/Meta-Llama-3-70B
device_map: auto
first_line: true
truncate: true
also_against: adacad
together: true
data:
  - data/cnndm.jsonl
  - {path: data/xsum.jsonl, template: summary-short}
systems:
  - plain
  - "cad:alpha=0.5"
  - "coiecd:alpha=0.5"
  - confcd
  - {name: adacad, method: "adacad:floor=0.3"}
  - {name: adacad without floor, method: "adacad:floor=0"}
  - auto
