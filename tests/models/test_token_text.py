from tokenizers import Tokenizer, models

from stepscope.models.token_text import Speller
from tiny_models import EOS, byte_tokenizer


def test_byte_level_tokens_give_back_the_bytes_of_any_text():
    tokenizer, text = byte_tokenizer(), "".join(map(chr, range(0x250))) + "ż🦊語"
    speller = Speller(tokenizer.backend_tokenizer)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(speller.bytes_of, tokens)) == text.encode()
    assert [speller.text_of(token) for token in (tokens[-1], EOS, 999)] == ["\\x9e", "</s>", ""]


def test_sentencepiece_tokens_keep_their_space_and_their_fallback_bytes():
    speller = Speller(Tokenizer(models.BPE({"▁the": 0, "<0xE8>": 1}, [])))
    assert [speller.bytes_of(token) for token in (0, 1)] == [b" the", b"\xe8"]
