"""The token in a real browser."""

import re
import socket

import psutil
import pytest

from browser import serving_at_once, visiting
from recorded_runs import record_run

OPENS_A_SOCKET = """() => new Promise(resolve => {
    const socket = new WebSocket(`ws://${location.host}/_stcore/stream`);
    socket.onopen = () => resolve(true);
    socket.onerror = () => resolve(false);
})"""


def own_address():
    """One of this machine's that is not loopback."""
    up = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    addresses = [each for name in up for each in psutil.net_if_addrs().get(name, ())]
    numbers = [each.address for each in addresses if each.family == socket.AF_INET]
    outward = [number for number in numbers if not number.startswith("127.")]
    return outward[0] if outward else pytest.skip("needs an address besides loopback")


@pytest.mark.browser
def test_beyond_loopback_the_page_its_files_and_its_socket_need_the_token(chromium, tmp_path):
    run_id = record_run()
    with (
        serving_at_once(tmp_path, "--host", own_address()) as server,
        visiting(chromium, server.url) as page,
    ):

        def statuses():
            paths = ("/", "/perfetto/frame.js", "/_stcore/health")
            return {page.request.get(path).status for path in paths}

        assert page.goto("/").status == 401
        assert page.request.get("/feed").status == 401
        assert "needs the token" in page.content()
        assert (statuses(), page.evaluate(OPENS_A_SOCKET)) == ({401}, False)

        token = re.search(r"/\?token=(\w+) ", server.log.read_text())[1]
        page.goto(f"/run?id={run_id}&token={token}")
        page.locator(".live-chart .trace").first.wait_for(state="attached")
        assert token not in page.url and run_id in page.url
        assert (statuses(), page.evaluate(OPENS_A_SOCKET)) == ({200}, True)
