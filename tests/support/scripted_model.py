"""A Llama whose next token depends on its last alone, so that its text is known beforehand."""

from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|done|>"]
SCRIPTS = [
    "▁rain ▁falls ▁here ▁often . </s>",
    "▁ask ▁why <|turn|> guest ▁waits </s>",
    "▁say ▁yes <|done|> ▁more ▁more",
    "▁sky <0xE2> <0x98> <0x94> ▁above </s>",
]
PIECES = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *" ".join(SCRIPTS).split()]
ID = {piece: number for number, piece in enumerate(dict.fromkeys(PIECES))}


def sentencepiece_like():
    """As Llama 2's: a word's space is part of its first piece, and a text's first is dropped."""
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ID], 0, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    spaces, first_space = decoders.Replace("▁", " "), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), first_space]
    )
    return tokenizer


def save_scripted_model(folder, eos_token="</s>"):
    width = -(-len(ID) // 16) * 16
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_attention_heads": width // 16}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=width, num_hidden_layers=1, **sizes))
    successors = torch.zeros(width, width)
    for script in SCRIPTS:
        for piece, following in pairwise(script.split()):
            successors[ID[following], ID[piece]] = 1
    weights = {name: torch.zeros_like(weight) for name, weight in model.state_dict().items()}
    weights |= {"model.embed_tokens.weight": torch.eye(width), "lm_head.weight": successors}
    model.load_state_dict(weights | {"model.norm.weight": torch.ones(width)})
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_like(), bos_token="<s>", eos_token=eos_token
    ).save_pretrained(folder)
    return folder
