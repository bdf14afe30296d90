"""The CLadder queries (Jin et al. 2023), answered with no assumption about hidden noise.

python benchmarks/cladder.py DATA_FOLDER
"""

import json
import sys
import time
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import ppl_cf as cf


def model(nodes):
    values = {}
    for node in nodes:
        chance = torch.tensor(node["p1"])[tuple(values[parent] for parent in node["parents"])]
        values[node["name"]] = pyro.sample(node["name"], dist.Bernoulli(chance)).long()


def arguments(line):
    kind, cause, effect = line["query_type"], line["treatment"], line["outcome"]
    if kind in ("ate", "ett"):
        return {"target": getattr(cf.queries, kind)(cause, effect)}
    if kind in ("nde", "nie"):
        return {"target": getattr(cf.queries, kind)(cause, line["mediators"], effect)}
    return {"target": effect, "do": line["action"], "given": line["evidence"]}


def main():
    lines = [json.loads(line) for line in (Path(sys.argv[1]) / "cladder" / "queries.jsonl").read_text().splitlines()]
    for method in ("twin", "enumerate"):
        start = time.process_time()
        answers = [cf.SCM(model, model_args=(line["nodes"],)).query(**arguments(line), method=method) for line in lines]
        errors = [abs(answer.mean - line["answer"]) for answer, line in zip(answers, lines, strict=True)]
        right, seconds = sum(error < 1e-8 for error in errors), time.process_time() - start
        print(f"{method}: {right} of {len(lines)} right to 1e-8, largest error {max(errors):.1g}, {seconds:.1f} s")


if __name__ == "__main__":
    main()
