"""Draw the mean reward of each step from the logs of `online_grpo.py`, as SVG.

python examples/plot_rewards.py out/true out/shuffled > rewards.svg
"""

import json
import sys
from html import escape
from itertools import cycle
from pathlib import Path

curves = {
    run.name: [json.loads(line)["reward"] for line in (run / "log.jsonl").read_text().splitlines()]
    for run in map(Path, sys.argv[1:])
}
steps = max(map(len, curves.values()))
xs = [round(50 + 470 * step / max(steps - 1, 1)) for step in range(steps)]


def y(reward: float) -> int:
    return round(250 - 210 * reward)


print('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 295" font-family="sans-serif">')
print('<rect width="640" height="295" fill="white"/><g font-size="12">')
print('<text x="12" y="22">Mean reward</text><text x="272" y="287">Step</text>')
for reward in (0, 0.25, 0.5, 0.75, 1):
    print(f'<path d="M50 {y(reward)}H520" stroke="#ddd"/>')
    print(f'<text x="12" y="{y(reward) + 4}">{reward:.2f}</text>')
for step in range(0, steps, max(steps // 10, 1)):
    print(f'<text x="{xs[step]}" y="268" text-anchor="middle">{step}</text>')
colours = cycle(["#0072b2", "#d55e00", "#009e73", "#cc79a7"])
for line, (name, rewards) in enumerate(curves.items()):
    colour = next(colours)
    points = " ".join(f"{xs[step]},{y(reward)}" for step, reward in enumerate(rewards))
    print(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
    print(f'<text x="535" y="{44 + 18 * line}" fill="{colour}">{escape(name)}</text>')
print("</g></svg>")
