"""Every command and call, on a small input and on one ten times as large.

The model is the toy, so that jaxrl's own costs show. A command's time includes starting Python, and compiling what the
cache lacks. A call is timed once it has compiled.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from workloads import word_problem

import jaxrl

STEPS = 30


def seconds(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def commands(folder: Path) -> None:
    def run(line: str, n: int = 1) -> None:
        words = line.format(n=n, steps=STEPS * n, rows=200 * n, answers=7 * n).split()
        subprocess.run([sys.executable, "-m", "jaxrl", *words], cwd=folder, check=True, capture_output=True)

    recipe = {"model": "builtin:toy", "init": "random", "reward": "exact", "optimizer.lr": 1e-3}
    recipe |= {
        "data": {"train": "task:copy", "eval": "task:copy", "chat": False},
        "eval": {"every": 5, "limit": 32},
    }
    (folder / "toy.yaml").write_text(json.dumps(recipe | {"rollout": {"max_tokens": 1, "group_size": 16}}))
    for line in ["--help", "doctor"]:
        print(f"{line:<78} {seconds(run, line):5.1f}", flush=True)
    for line in [
        "train toy.yaml out=run{n} steps={steps}",
        "train toy.yaml out=wide{n} steps=3 rollout.prompts={answers}",
        "eval run10 eval.limit=200 eval.samples={answers}",
        "generate run10 3= -n {answers} --max-tokens 90",
        "traces sample run10 kept{n}.jsonl --prompts {rows} rollout.stop=[0,1,2,3,4,5]",
        "report run{n}",
        "fit run{n}",
        "export run{n} exported{n}",
    ]:
        print(f"{line:<78} {seconds(run, line, 1):5.1f} {seconds(run, line, 10):5.1f}", flush=True)


def calls(model: Path) -> None:
    policy = jaxrl.load(model)

    def texts(count: int) -> list[str]:
        return [word_problem(random.Random(i)) for i in range(count)]

    def score(n: int) -> None:
        answers = [f"{text} So it is \\boxed{{{i}}}." for i, text in enumerate(texts(3000 * n))]
        jaxrl.rewards.math(completions=answers, answer=list(range(len(answers))))

    with jaxrl.serve(model, port=0) as server, ThreadPoolExecutor(16) as pool:
        client = openai.OpenAI(base_url=server.url, api_key="unused")

        def ask(text: str) -> object:
            return client.completions.create(model="toy", prompt=text, max_tokens=20)

        for name, action in {
            "generate, 70 prompts": lambda n: policy.generate(texts(70 * n), max_tokens=20, seed=0),
            "logprobs, 70 lists": lambda n: policy.logprobs([list(t.encode()[:60]) for t in texts(70 * n)]),
            "rewards.math, 3,000 answers": score,
            "serve, 70 requests": lambda n: list(pool.map(ask, texts(70 * n))),
        }.items():
            _, _, small, large = (seconds(action, n) for n in (1, 10, 1, 10))
            print(f"{name:<78} {small:5.2f} {large:5.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        commands(Path(scratch))
        calls(Path(scratch, "run10"))
