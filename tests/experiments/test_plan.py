import pytest

from stepscope.errors import InputError
from stepscope.experiments.plan import Plan, parse_vary


def plan(*options, base=None, **counts):
    return Plan.parse({"base": base or {"prompts": ["hi"]}, "vary": parse_vary(options), **counts})


def test_the_grid_holds_every_combination():
    grid = plan("cache=static, dynamic", "max-batch=1,8").combinations()
    assert [(point.config.cache, point.config.max_batch) for point in grid] == [
        ("static", 1),
        ("static", 8),
        ("dynamic", 1),
        ("dynamic", 8),
    ]
    assert grid[1].label == "cache=static, max_batch=8"


@pytest.mark.parametrize(
    ("option", "name", "values"),
    [
        ("kv-memory=512KiB,2 GiB", "kv_memory", [512 * 2**10, 2 * 2**30]),
        ('system="Be brief, please",a=b', "system", ["Be brief, please", "a=b"]),
        ("prefix_cache=off,on", "prefix_cache", [False, True]),
        ("cache=none,static", "cache", ["none", "static"]),
        ("profile=default,2:4", "profile", [None, (2, 4)]),
        ("prompts=one,two", "prompts", [("one",), ("two",)]),
    ],
)
def test_values_are_read_as_their_setting_reads_them(option, name, values):
    assert [getattr(point.config, name) for point in plan(option).combinations()] == values


def test_the_workload_itself_can_be_varied():
    grid = plan("workload=a.jsonl", "workload=b.jsonl", base={"limit": 2}).combinations()
    assert [point.config.workload for point in grid] == ["a.jsonl", "b.jsonl"]


def test_an_invalid_combination_keeps_its_place_and_its_reason():
    static, dynamic = plan("cache=static,dynamic", "prefix_cache=on").combinations()
    assert static.config is None
    assert "dynamic cache only" in static.error
    assert dynamic.config.prefix_cache


@pytest.mark.parametrize(
    ("options", "counts", "message"),
    [
        (["cash=static"], {}, "no setting called 'cash'"),
        (["cache"], {}, "like cache=static,dynamic"),
        (["cache="], {}, "no values"),
        (["cache=static,static"], {}, "given twice"),
        (['system="open'], {}, "in quotes"),
        (["cache=static"], {"repeats": 0}, "repeats cannot be 0"),
        (["cache=static"], {"repeats": 10**9}, "limit is 2,000"),
        (
            [f"{name}={','.join(map(str, range(1, 999)))}" for name in ("seed", "limit", "top_k")],
            {},
            "limit is 2,000",
        ),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(options, counts, message):
    with pytest.raises(InputError, match=message):
        plan(*options, **counts)


def test_default_unsets_what_a_built_in_workload_would_set():
    plan = Plan(base={"workload": "shared-prefix"}, vary={"concurrency": ("default", "2")})
    assert [each.config.concurrency for each in plan.combinations()] == [None, 2]
