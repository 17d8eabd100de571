"""The reference sampler against transformers' filters and the distribution that they define."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stepscope_kernels.inputs import SamplingTable
from stepscope_kernels.reference import sample

SAMPLES = 1500


def sample_tokens(logits, seeds, positions, temperature, top_k=0, top_p=1.0, min_p=0.0):
    rows = torch.arange(SAMPLES)
    settings = (torch.full([SAMPLES], value) for value in (temperature, top_k, top_p, min_p))
    spans = torch.stack([rows, positions, torch.ones_like(rows), rows], dim=1)
    tokens, out = torch.full([SAMPLES, int(positions.max()) + 2], -1), torch.empty(SAMPLES, 3)
    sample(logits.expand(SAMPLES, -1), spans, SamplingTable(*settings, seeds), tokens, out, True)
    return out[:, 0].long()


@pytest.mark.parametrize(
    ("filters", "warpers", "varied"),
    [
        ({}, [], "seed"),
        ({}, [], "position"),
        ({"top_k": 5}, [TopKLogitsWarper(5)], "seed"),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)], "seed"),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)], "position"),
        ({"top_k": 6, "top_p": 0.8}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)], "position"),
    ],
)
def test_samples_follow_the_filtered_distribution(filters, warpers, varied):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)) / 2
    scores = logits / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].double().softmax(0) * SAMPLES
    counting, fixed = torch.arange(SAMPLES), torch.zeros(SAMPLES, dtype=torch.long)
    keys = (counting, fixed) if varied == "seed" else (fixed, counting)

    counts = sample_tokens(logits, *keys, 0.8, **filters).bincount(minlength=12)

    assert (counts > 0).tolist() == (expected > 0).tolist()
    assert chisquare(counts[counts > 0], expected[expected > 0]).pvalue > 0.001
