"""Tokens against the tokenizers and sentencepiece libraries, and chats against transformers."""

import json
import shutil
from datetime import date

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from engine_runs import run_engine
from stepscope.config import RunConfig
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import open_checkpoint
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.worker.executor import read_workload
from stepscope.workloads.preview.preview import preview
from tiny_models import save_tiny_model

CORPUS = ["Lists:\n\n1 one, 2 two\n\n", "the rain in the hills", "it rains, and it rains 22"] * 9
TEXT = "the rain:\n\n1 and 22 it"
CHAT = [{"role": "user", "content": "<b> & ż"}, {"role": "assistant", "content": " Yes "}]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("named_class", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_tokenizer_json_decides_whatever_class_is_named(tmp_path, named_class):
    """SmolLM2 names the first and splits digits; DeepSeek names the second and works on bytes."""
    library = Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    library.decoder = decoders.ByteLevel()
    library.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    save_tiny_model(tmp_path, tokenizer=False, vocab_size=library.get_vocab_size())
    library.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named_class}))

    expected = library.encode(TEXT).ids
    facts = run_engine(tmp_path, [TEXT], max_tokens=30)
    assert facts.requests[0].prompt_token_ids == expected
    assert facts.ends[0].text == library.decode(facts.outputs[0]) and " " in facts.ends[0].text
    seen = preview(RunConfig(model=tmp_path, prompts=TEXT), None, on_gpu=False)
    assert seen.exact and seen.prompt_tokens == [len(expected)]


@pytest.mark.hub
def test_the_first_run_model_reads_text_as_it_was_trained_to():
    config = RunConfig(prompts="List:\n\n1", raw=True)
    (turn,) = read_workload(config, open_checkpoint(config)).turns
    assert turn.prompt.token_ids == [6106, 42, 1116, 33]


@pytest.mark.hub
def test_the_first_run_model_s_chat_is_transformers_own():
    folder = hub.fetch_description(FIRST_RUN_MODEL)
    assert ModelTokenizer(folder).render(CHAT) == rendered_by_transformers(folder)


def rendered_by_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{{ messages | tojson }}{{ messages[0] | tojson(indent=1) }}{{ eos_token }}",
        "{% for m in messages %}\n  {% generation %}{{ m.role }}{% endgeneration %}\n{% endfor %}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% break %}"
        "{% endfor %}{{ ns.n }}{{ dict(a=1) }}{{ tools is none }}{{ pad_token is defined }}",
        "{{ strftime_now('%Y') }}{% if add_generation_prompt %}>{% endif %}\n",
    ],
)
def test_chat_templates_render_as_in_transformers(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    rendered = ModelTokenizer(folder).render(CHAT)
    assert rendered == rendered_by_transformers(folder)
    assert "strftime" not in template or str(date.today().year) in rendered


@pytest.mark.parametrize("template", ["{{ 1 + messages }}", "{% if %}", "{{ ''.__class__() }}"])
def test_a_broken_template_is_the_model_s_fault(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match="chat template"):
        ModelTokenizer(folder).render(CHAT)


NUMBERED = {"258": {"content": "<|tool|>", "special": True}, "259": {"content": "<x>"}}


@pytest.mark.parametrize(
    ("file", "stated"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": NUMBERED}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<|tool|>", "<x>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": ["<|tool|>", "<x>"]}),
        ("tokenizer_config.json", {"pad_token": "<x>", "eos_token": "<|tool|>"}),
        ("added_tokens.json", {"<x>": 259, "<|tool|>": 258}),
    ],
)
def test_markers_that_only_other_files_declare_are_tokens(folder, file, stated):
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    edit_json(folder / file, **stated)
    text, tokenizer = "a<|tool|>b<x>", ModelTokenizer(folder)
    ids, reference = (
        tokenizer.encode(text, add_special_tokens=True),
        AutoTokenizer.from_pretrained(folder),
    )
    assert ids == reference.encode(text) and ids[2::2] == [258, 259]
    assert tokenizer.backend_tokenizer.decode(ids) == reference.decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize(("settings", "expected"), [({}, "<s></s>"), ({"bos_token": None}, "</s>")])
def test_a_template_gets_the_config_s_ends_where_the_settings_are_silent(
    folder, settings, expected
):
    (folder / "chat_template.jinja").unlink()
    templates = {"chat_template": {"tool_use": "", "default": "{{ bos_token }}{{ eos_token }}"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | templates))
    assert ModelTokenizer(folder).render(CHAT) == expected


def test_a_saved_truncation_cuts_no_prompt(folder):
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.enable_truncation(4)
    library.save(str(folder / "tokenizer.json"))
    assert len(ModelTokenizer(folder).encode("a" * 9, add_special_tokens=False)) == 9


@pytest.mark.parametrize(
    "settings", [{}, {"tokenizer_class": "LlamaTokenizer"}, {"add_bos_token": False}]
)
def test_a_lone_sentencepiece_model_is_read_as_its_library_reads_it(tmp_path, settings):
    save_tiny_model(tmp_path, tokenizer=False, vocab_size=300, bos_token_id=1, eos_token_id=2)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    library = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    facts = run_engine(tmp_path, [TEXT], max_tokens=1)
    expected = library.encode(TEXT, add_bos=settings.get("add_bos_token", True))
    assert facts.requests[0].prompt_token_ids == expected


def test_gpt_2_s_two_files_are_read_as_its_tokenizer_json(tmp_path):
    library = ByteLevelBPETokenizer()
    library.train_from_iterator(CORPUS, show_progress=False, special_tokens=["<|endoftext|>"])
    save_tiny_model(tmp_path, "gpt2", tokenizer=False, vocab_size=library.get_vocab_size())
    library.save_model(str(tmp_path))
    facts = run_engine(tmp_path, [TEXT], max_tokens=1)
    assert facts.requests[0].prompt_token_ids == library.encode(TEXT).ids
