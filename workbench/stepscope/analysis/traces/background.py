"""Parsing a trace in a subprocess, so that it takes no time or memory from the page."""

import subprocess
import sys
import threading
from pathlib import Path

from stepscope.analysis.traces.cache import cache_summary, summary_json, summary_path
from stepscope.errors import InputError

REFUSED, SUMMARY = "refused: ", "summary: "


class Parse:
    """A parse under way. Once `ended`, the summary is in the cache, or `error` says why not."""

    def __init__(self, path: Path) -> None:
        self.done = 0.0
        self.ended = False
        self.error: str | None = None
        threading.Thread(target=self._follow, args=[path, summary_path(path)], daemon=True).start()

    def _follow(self, path: Path, cache_path: Path) -> None:
        command = [sys.executable, "-P", "-X", "utf8", "-m", __name__, str(path)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
            for line in process.stdout or ():
                if line.startswith(REFUSED):
                    self.error = line.removeprefix(REFUSED).strip()
                elif line.startswith(SUMMARY):
                    cache_summary(path, cache_path, line.removeprefix(SUMMARY).encode())
                else:
                    self.done = float(line)
        if process.returncode:
            self.error = (
                f"Reading {path.name} stopped early, perhaps for lack of memory. "
                "Free some and try again, or profile fewer steps."
            )
        self.ended = True


if __name__ == "__main__":
    try:
        encoded = summary_json(Path(sys.argv[1]), lambda done: print(done, flush=True))
        print(f"{SUMMARY}{encoded.decode()}")
    except InputError as error:
        print(f"{REFUSED}{error}")
