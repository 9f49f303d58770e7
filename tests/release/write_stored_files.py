"""Writes the files that users store, with whichever Counterpoint is installed.

To record a release, install it and run this file on a new folder, with `tests/support` on `PYTHONPATH`.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import tiny

QUESTIONS = """id,question,context,answers
a,Who leads the audit?,"Since May, Priya Raman has led the audit.",Priya Raman|Raman
b,When does the office close?,The office closes at 4 pm on all weekdays.,4 pm
c,What is the dose?,The dose is 2.5 mg a day.,2.5 mg
d,Where is the capital?,The region moved its capital to Lyon.,Lyon
"""
RUN = "run questions.csv --model ./model --device cpu"
RUNS = {
    "sampled": f"{RUN} --method cad --temperature 1 --seed 3 --max-tokens 12 --output sampled.jsonl",
    "amateur": f"{RUN} --method cd:amateur=./base --max-tokens 12 --output amateur.jsonl",
    "chat": f"{RUN} --min-tokens 256 --output chat.jsonl",
}
EVAL = (
    "eval questions.csv --model ./model --device cpu --output evaluation "
    "--method plain --method adacad --method cd:amateur=./base"
)
EXTRACT = "extract --base ./base --adapted ./model --rank 4 --output adapter"
GENERATE = "generate Why? --model ./model --device cpu --method lgcd:adapter=adapter --max-tokens 12 --json"
BENCH = "bench --model ./model --device cpu --requests 1 --max-tokens 4 --prompt-tokens 8 --json"


def write(folder):
    def run(command):
        arguments = [sys.executable, "-m", "counterpoint", *shlex.split(command)]
        return subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    model = tiny.random_model("llama", num_hidden_layers=2, tie_word_embeddings=False)
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE)
    tiny.save(folder / "model", model, tokenizer)
    tiny.save(folder / "base", tiny.perturbed(model), tokenizer)
    (folder / "questions.csv").write_text(QUESTIONS)
    for command in [EXTRACT, *RUNS.values(), EVAL]:
        run(command)
    (folder / "adapter-tokens.json").write_text(json.dumps(json.loads(run(GENERATE))["token_ids"]))
    (folder / "bench.json").write_text(run(BENCH))
    # An adapter names its models by their full paths, which mean nothing on another machine.
    for path in folder.glob("adapter/*.json"):
        path.write_text(path.read_text().replace(str(folder.resolve()), "."))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
