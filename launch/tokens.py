"""The secrets that hosts need."""

import os

NAMES = ["HF_TOKEN", "WANDB_API_KEY"]  # --token adds to them


def present() -> dict[str, str]:
    return {name: os.environ[name] for name in NAMES if os.environ.get(name, "").strip()}


def redact(text: str) -> str:
    for name, value in present().items():
        text = text.replace(value.strip(), f"<{name}>")
    return text
