from tokenizers import Tokenizer, models

from stepscope.models.text.token_text import TokenTexts
from tiny_models import EOS, byte_tokenizer


def test_byte_level_tokens_give_back_the_bytes_of_any_text():
    tokenizer, text = byte_tokenizer(), "".join(map(chr, range(0x250))) + "ż🦊語"
    token_texts = TokenTexts(tokenizer.backend_tokenizer)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(token_texts.bytes_of, tokens)) == text.encode()
    assert [token_texts.text_of(token) for token in (tokens[-1], EOS, 999)] == ["\\x9e", "</s>", ""]


def test_sentencepiece_tokens_keep_their_space_and_their_fallback_bytes():
    token_texts = TokenTexts(Tokenizer(models.BPE({"▁the": 0, "<0xE8>": 1}, [])))
    assert [token_texts.bytes_of(token) for token in (0, 1)] == [b" the", b"\xe8"]
