import asyncio

import pytest

import stepscope
from stand_in_servers import plain_answer, standing_in
from stepscope import RunConfig
from stepscope.experiments.capacity import search

pytestmark = pytest.mark.slow
SERVICE_S = 0.02


def test_a_server_that_serves_one_at_a_time_holds_less_than_its_service_rate(monkeypatch):
    monkeypatch.setattr(search, "PRECISION", 1.5)
    turn = asyncio.Lock()

    async def one_at_a_time(stream):
        async with turn:
            await asyncio.sleep(SERVICE_S)
            await plain_answer(stream)

    with standing_in(one_at_a_time) as server:
        workload = "synthetic:requests=20,input=4,output=1"
        config = RunConfig(url=server.url, workload=workload, slo=["ttft_p50<5s"], burstiness=1e6)
        found = stepscope.capacity(config, target_rate=1000, gpu_hour_price=2)
    assert found.rate < 1 / SERVICE_S and found.replicas > 1000 * SERVICE_S
    assert found.limited_by is None and "an hour of the server" in found._repr_html_()
    assert found.table()["rate"].max() == found.rate
