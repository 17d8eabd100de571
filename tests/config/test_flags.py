import argparse
import json
import re
import shlex

import pytest

from stepscope import RunConfig
from stepscope.cli import COMMANDS, main
from stepscope.config.flags import add_settings, command_line, config_from, flag
from stepscope.config.groups import RepeatSettings, ServingSettings
from stepscope.errors import InputError
from stepscope.experiments.plan import parse_vary
from stepscope.export.tables import FORMATS, TABLES


def parse(words):
    parser = argparse.ArgumentParser()
    add_settings(parser)
    return config_from(parser.parse_args(words))


@pytest.mark.parametrize(
    "settings",
    [
        {"prompts": ['it\'s $(true) `x` "y"\nż', "two"], "system": "", "name": "default"},
        {"prompts": ["-h", "--json"], "stop": ["-x", "\n", "--", "a b"], "tag": ["a", "b"]},
        {"prompts": "x", "kv_memory": "2GiB", "profile": "10:14", "graphs": False, "logprobs": 0},
        {"prompts": "x", "temperature": 1e-7, "raw": True, "cache": "static", "dtype": "float16"},
        {"requests": [{"messages": [{"role": "user", "content": "'"}], "output": {"seed": 3}}]},
        {"prompts": "x", "json_schema": {}, "logit_bias": {3: -1.5}, "stop_token_ids": [1, 2]},
        {
            "prompts": "x",
            "tools": [{"name": "f"}],
            "tool_choice": "f",
            "parallel_tool_calls": False,
        },
        {"prompts": "x", "chat_template_kwargs": {"a": "'ż'"}, "reasoning_effort": "none"},
        {"workload": "shared-prefix", "prefix_cache": False},
        {"workload": "mixed-lengths", "kv_tokens": None},
        {"workload": "mixed-lengths", "kv_tokens": 4096, "max_length": 1024},
    ],
)
def test_the_command_line_of_a_config_gives_that_config(settings):
    config = RunConfig.parse(settings)
    program, command, *words = shlex.split(command_line(config))
    assert (program, command) == ("stepscope", "run")
    assert parse(words) == config


def test_the_command_line_names_only_what_differs():
    config = RunConfig(prompts="Why?", max_tokens=5, cache="dynamic")
    assert command_line(config) == "stepscope run 'Why?' --max-tokens 5"


@pytest.mark.parametrize(
    ("text", "size"), [("1.5GiB", 3 * 2**29), (" .5 kib ", 512), ("2MB", 2 * 10**6), ("4096", 4096)]
)
def test_a_size_is_read_with_its_unit(text, size):
    assert parse(["x", "--kv-memory", text]).kv_memory == size


@pytest.mark.parametrize("text", ["1,5GiB", "1,000,000", "1.GiB", "1.000.000", "1GiB 512MiB"])
def test_a_size_is_never_read_in_part(text):
    with pytest.raises(InputError, match=r"kv_memory cannot be .* like 512MiB or 1\.5GiB"):
        parse(["x", "--kv-memory", text])


def help_text(capsys, *command):
    with pytest.raises(SystemExit) as stopped:
        main([*command, "--help"])
    assert stopped.value.code == 0
    return capsys.readouterr().out


def test_every_setting_has_a_flag(capsys):
    text = help_text(capsys, "run")
    unflagged = [name for name in RunConfig.model_fields if flag(name) not in text]
    of_other_commands = [*ServingSettings.model_fields, *RepeatSettings.model_fields]
    assert unflagged == ["imported", "prompts", *of_other_commands]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help(capsys, command):
    assert COMMANDS[command] in help_text(capsys)
    assert re.match(f"usage: (torchrun .* -m )?stepscope {command}", help_text(capsys, command))


def test_export_offers_every_table_and_format(capsys):
    for names in (TABLES, FORMATS):
        assert f"{{{','.join(names)}}}" in help_text(capsys, "export")


def test_a_number_may_have_commas_between_its_thousands():
    config = RunConfig(prompts="1,000", name="2,000", kv_tokens="1,024", rate="1,000.5")
    assert (config.prompts, config.name) == (("1,000",), "2,000")
    assert (config.kv_tokens, config.rate) == (1024, 1000.5)
    for decimal_comma in "0,500", "1,5":
        with pytest.raises(InputError, match="temperature cannot be"):
            config.changed(temperature=decimal_comma)


def test_a_servers_command_names_a_temperature_only_if_it_was_given():
    assert command_line(RunConfig(served=True)) == "stepscope serve"
    assert command_line(RunConfig(served=True, temperature=0)).endswith("serve --temperature 0.0")
    assert command_line(RunConfig(served=True, top_k=0)).endswith("serve --top-k 0")


def test_a_private_server_takes_template_switches_and_no_text():
    assert RunConfig(served=True, private=True, chat_template_kwargs={"enable_thinking": False})
    with pytest.raises(ValueError, match="chat_template_kwargs would be recorded"):
        RunConfig(served=True, private=True, chat_template_kwargs={"signature": "Ann"})


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[1,2],[3]", ("[1,2]", "[3]")),
        ('none, {"a": "],", "b": 1} ,b.json', ("none", '{"a": "],", "b": 1}', "b.json")),
        ('"[1,[2]]",4', ("[1,[2]]", "4")),
    ],
)
def test_json_is_one_value_of_a_sweep(text, values):
    assert parse_vary([f"json_schema={text}"]) == {"json_schema": values}


SCHEMA = {"type": "object", "properties": {"żółw": {"type": "null"}}}
NAMED = {"name": "pet", "strict": True, "schema": SCHEMA}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [SCHEMA, NAMED, {"type": "json_schema", "json_schema": NAMED}])
def test_a_schemas_file_is_read_into_the_settings(tmp_path, saved, encoding):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(saved, ensure_ascii=False, indent=2), encoding)
    assert parse(["x", "--json-schema", str(file)]).json_schema == SCHEMA
    assert RunConfig(prompts="x", json_schema=file).json_schema == SCHEMA


def test_a_file_of_tools_may_hold_a_list_one_tool_or_a_body(tmp_path):
    tool, file = {"type": "function", "function": {"name": "f"}}, tmp_path / "tools.json"
    for saved in ([tool], tool, {"tools": [tool]}, [{"name": "f"}]):
        file.write_text(json.dumps(saved))
        assert parse(["x", "--tools", str(file)]).tools == (tool,)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot be read: No such file"),
        (b"{'type': 1}", "not valid JSON: .* line 1 column 2"),
        ('{"title": "é"}'.encode("cp1252"), "not in UTF-8"),
        (b"[1]", "json_schema cannot be"),
        (b" " * (4 * 2**20 + 1), "over the limit of 4 MiB"),
    ],
    ids=range(5),
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, data, message):
    if data:
        (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(InputError, match=message):
        parse(["x", "--json-schema", str(tmp_path / "a.json")])


def test_a_request_cannot_name_a_file(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    with pytest.raises(InputError, match="not valid JSON"):
        RunConfig.parse(
            {"requests": [{"prompt": "x", "output": {"json_schema": f"{tmp_path}/a.json"}}]}
        )


@pytest.mark.parametrize("text", ["13,198", "13 198", "[13, 198]"])
def test_token_ids_are_listed_in_any_usual_way(text):
    assert parse(["x", "--stop-token-ids", text]).stop_token_ids == (13, 198)
