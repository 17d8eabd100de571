import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models

from scripted_model import ID, sentencepiece_like
from stepscope.engine.detokenizer import TextStream, decoding_context
from stepscope.models.text.tokenizer import ModelTokenizer
from tiny_models import byte_tokenizer

WORDS = ["ok ", "EN", "D!", "Z", "E", "a"]


def byte_fallback_tokenizer():
    """Llama 2's and Mistral's way with bytes: ids 0 to 255 are bytes, then come the words."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def stream_of(tokenizer, prompt=(), stops=()):
    return TextStream(ModelTokenizer(Path("no settings"), tokenizer.to_str()), prompt, stops)


def stream(tokens, *stops):
    text = stream_of(byte_fallback_tokenizer(), stops=stops)
    ids = [256 + WORDS.index(token) if isinstance(token, str) else token for token in tokens]
    return [text.push(id) for id in ids], text.flush(), text.stopped


@pytest.mark.parametrize("stops", [(), ("END",)])
def test_characters_that_arrive_as_bytes_stay_whole(stops):
    pieces, rest, _ = stream("ż🦊語".encode(), *stops)
    assert (pieces, rest) == (["", "ż", "", "", "", "🦊", "", "", "語"], "")


def test_an_invalid_byte_does_not_end_the_stream():
    pieces, rest, _ = stream([*"ż".encode(), 0xF0, "a", "Z"])
    assert "".join(pieces) + rest == "ż\ufffdaZ"


def test_the_start_of_a_stop_string_does_not_leak():
    assert stream(["ok ", "EN", "D!"], "END") == (["ok ", "", ""], "", True)


def test_a_false_start_is_released():
    assert stream(["ok ", "EN", "Z"], "END") == (["ok ", "", "ENZ"], "", False)
    assert stream(["E", "EN"], "END") == (["", "E"], "EN", False)


def test_the_earliest_of_several_stop_strings_wins():
    assert stream(["ok ", "EN", "D!"], "!", "ND") == (["ok ", "E", ""], "", True)


def test_a_special_token_can_be_a_stop_string():
    tokenizer = byte_fallback_tokenizer()
    tokenizer.add_special_tokens(["<end>"])
    text = stream_of(tokenizer, stops=("<end>", "END"))
    assert [text.push(tokenizer.token_to_id(piece)) for piece in ("EN", "<end>")] == ["", "EN"]
    assert text.stopped


def output_text(prompt, pieces, *stops):
    text = stream_of(sentencepiece_like(), [ID[piece] for piece in prompt.split()], stops)
    shown = ""
    for piece in pieces.split():
        shown += "" if text.stopped else text.push(ID[piece])
    return shown + text.flush()


@pytest.mark.parametrize(
    ("prompt", "pieces", "expected"),
    [
        ("<s> ▁rain", "▁falls ▁here", " falls here"),
        ("<s>", "▁falls ▁here", "falls here"),
        ("<s> ▁", "▁falls", " falls"),
        ("<s> ▁rain <|turn|>", "▁falls", " falls"),
        ("<s> ▁rain <0x0A>", "▁falls", " falls"),
        ("<s> ▁rain <0xE2> <0x98> <0x94>", "<0xE2> <0x98> <0x94> ▁here", "☔ here"),
        ("<s> ▁rain <0xE2>", "<0x98> <0x94> ▁here", "☔ here"),
        ("<s> ▁rain <0xE2>", "▁falls", " falls"),
        ("<s> ▁rain", "<0x41> <0xF0> ▁falls ▁here", "A\ufffd falls here"),
    ],
)
def test_the_text_continues_the_prompt(prompt, pieces, expected):
    assert output_text(prompt, pieces) == expected


@pytest.mark.parametrize(
    "tokenizer", [sentencepiece_like(), byte_tokenizer().backend_tokenizer], ids=["pieces", "bytes"]
)
def test_prompt_and_output_together_are_what_the_library_decodes(tokenizer):
    words = random.Random(0).choices(["rain", " falls", " ", "\n", "☔", "語", "</s>", "."], k=300)
    for first in range(0, 300, 10):
        ids = tokenizer.encode("".join(words[first : first + 10])).ids
        for cut in range(1, len(ids)):
            before = tokenizer.decode(ids[:cut])
            text = stream_of(tokenizer, ids[:cut])
            after = "".join(map(text.push, ids[cut:])) + text.flush()
            if "\ufffd" not in before:
                assert before + after == tokenizer.decode(ids)
            else:
                assert after and tokenizer.decode(ids).endswith(after)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|turn|>guest", " falls"),
        ("<|turn|>", " falls"),
        ("ls<|", " fal"),
        ("|>g", " falls"),
        ("lsgu", " fal"),
        ("<|turn|>host", " fallsguest here"),
    ],
)
def test_stop_strings_see_special_tokens_and_past_them(stop, expected):
    assert output_text("▁rain", "▁falls <|turn|> guest ▁here", stop) == expected


def test_a_long_run_of_invalid_bytes_in_the_prompt_is_passed_over():
    tokenizer = ModelTokenizer(Path("no settings"), sentencepiece_like().to_str())
    assert decoding_context(tokenizer, [ID["▁rain"], *[ID["<0xFF>"]] * 9999]) == [ID["▁rain"]]
    assert output_text("▁rain" + " <0xFF>" * 9999, "▁falls") == " falls"
