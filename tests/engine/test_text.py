import pytest
from tokenizers import Tokenizer, decoders, models

from stepscope.engine.text import TextStream

WORDS = ["ok ", "EN", "D!", "Z", "E", "a"]


def byte_fallback_tokenizer():
    """Llama 2's and Mistral's way with bytes: ids 0 to 255 are bytes, then come the words."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def stream(tokens, *stops):
    text = TextStream(byte_fallback_tokenizer(), stops)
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
    text = TextStream(tokenizer, ("<end>", "END"))
    assert [text.push(tokenizer.token_to_id(piece)) for piece in ("EN", "<end>")] == ["", "EN"]
    assert text.stopped
