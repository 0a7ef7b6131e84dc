"""Printing results as a Markdown table, a row at a time."""

import jax
import optax


def header(*columns: str) -> None:
    print(f"\njax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"
