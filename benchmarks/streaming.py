"""Long-tailed episodes, on-policy, with a fixed offset and streaming: `python -m benchmarks.streaming`.

They are those of `benchmarks.serving`: a tiny model, and a tool that is sometimes slow.
"""

import argparse

from benchmarks.common import apart
from benchmarks.serving import PROMPTS, train_with_slow_tools


def groups_a_second(scratch, steps, sync):
    """Returns the rate over the whole run, with its filling and draining, and the mean and the most staleness."""
    rows = train_with_slow_tools(scratch, steps, sync).metrics
    rate = steps * PROMPTS / sum(row["time/step"] for row in rows)
    return rate, sum(row["policy/staleness"] for row in rows) / steps, max(row["policy/staleness_max"] for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--offset", type=int, default=4)
    arguments = parser.parse_args()
    offset = {"offset": arguments.offset}
    rates = []
    for name, sync in {"on-policy": {}, "fixed": offset, "streaming": offset | {"streaming": True}}.items():
        rate, mean, most = apart(groups_a_second, steps=arguments.steps, sync=sync)
        rates.append(rate)
        print(f"{name}: {rate:.2f} groups/s, ratio {rate / rates[0]:.2f}; staleness {mean:.1f}, to {most}", flush=True)


if __name__ == "__main__":
    main()
