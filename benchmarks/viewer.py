"""How fast the token view opens and scrolls with 100,000 tokens: `python -m benchmarks.viewer`."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support import toy, toy_tokenizer
from tests.support.browser import chromium, watched_page
from tests.support.servers import in_thread
from tests.support.upstream import Upstream

_FRAMES, _PIXELS_A_FRAME = 600, 50
_SCROLL = """async ([frames, pixels]) => {
  const times = [];
  while (times.length <= frames) {
    scrollBy(0, pixels);
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, before) => time - times[before]);
}"""


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Upstream(answer=toy_tokenizer.answer) as engine,
        in_thread(
            upstream=engine.url,
            data_dir=folder,
            tokenizer=[str(toy_tokenizer.save(Path(folder, "toy")))],
        ) as tape,
        chromium() as browser,
        watched_page(browser, tape.url) as page,
    ):
        turn = [toy.user("One line of twenty.\n" * 25), {"role": "assistant", "content": "OK."}]
        tape.chat((turn * 200)[:-1], "/t/long")
        (record,) = tape.records("long")
        assert record["spans"], record["attribution_failure"]
        began = time.perf_counter()
        page.goto(f"/ui/trajectories/long/records/{record['id']}")
        page.wait_for_selector("#token-list .token")
        print(f"{len(record['token_ids']):,} tokens open in {time.perf_counter() - began:.2f} s")
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        frames = page.evaluate(_SCROLL, [_FRAMES, _PIXELS_A_FRAME])
        used = {m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]}
        print(f"CPU of the page's thread: {1000 * used['TaskDuration'] / _FRAMES:.1f} ms a frame")
        cuts = statistics.quantiles(frames, n=20)
        print(f"Between frames: median {cuts[9]:.1f} ms, 95th percentile {cuts[18]:.1f} ms")


if __name__ == "__main__":
    main()
