import pytest
import torch

from kernel_inputs import DEVICE, every_dtype, integers, normal
from stepscope_kernels import fused, reference
from stepscope_kernels.inputs import Processors, SamplingTable

# temperature, top-k, top-p, min-p
GREEDY = (0.0, 3, 0.1, 0.9)
PLAIN = (0.7, 0, 1.0, 0.0)
FILTERS = [(5.0, 4, 1.0, 0.0), (1.5, 0, 0.3, 0.0), (2.0, 0, 1.0, 0.4), (3.0, 40, 0.2, 0.05)]


def make_table(settings):
    temperature, top_k, top_p, min_p = torch.tensor(settings, device=DEVICE).T.contiguous()
    seeds = [(row * 0x9E3779B97F4A7C15 + 11) % 2**63 for row in range(len(settings))]
    return SamplingTable(temperature, top_k.int(), top_p, min_p, integers(seeds, torch.int64))


def sampled(operations, logits, settings, filtered):
    """The tokens and the results. Spans use the rows in reverse, and row 1's entry is taken."""
    rows, table = len(logits), make_table(settings[::-1])
    spans = integers([(rows - 1 - index, index % 5, 2, 2 * index) for index in range(rows)])
    tokens = integers([[7 if row == 1 else -1] * 7 for row in range(rows)])
    out = torch.full((rows, 3), torch.nan, pin_memory=DEVICE == "cuda")
    operations.sample(logits, spans, table, tokens, out, filtered)
    return tokens.cpu(), out


def check_sample(logits, settings, filtered):
    tokens, out = sampled(fused, logits, settings, filtered)
    expected_tokens, expected = sampled(reference, logits, settings, filtered)
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-4)


@every_dtype
@pytest.mark.parametrize("vocab_size", [50, 2500])
def test_unfiltered(dtype, vocab_size):
    check_sample(2 * normal(4, vocab_size, dtype=dtype), [GREEDY, PLAIN, PLAIN, GREEDY], False)


@pytest.mark.parametrize("operations", [fused, reference])
def test_a_top_p_of_0_keeps_the_likeliest_token(operations):
    logits = normal(3, 700, dtype=torch.float32)
    _, out = sampled(operations, logits, [(5.0, 0, 0.0, 0.0)] * 3, True)
    assert out[:, 0].tolist() == logits.argmax(1).tolist()


def test_masked_logits():
    logits = 2 * normal(6, 700, dtype=torch.float32)
    logits[:, 3:], logits[::2, :2], logits[::2, 2] = -torch.inf, -torch.inf, -1e30
    check_sample(logits, [GREEDY, PLAIN, *FILTERS], True)


@every_dtype
def test_filtered(dtype):
    logits = 2 * normal(6, 700, dtype=dtype)
    logits[::2] -= 20  # negative floats rank by their bits in reverse
    check_sample(logits, [GREEDY, PLAIN, *FILTERS], True)


@pytest.mark.parametrize(
    "settings", [(9.0, 1, 1.0, 0.0), (9.0, 0, 1e-6, 0.0), (9.0, 0, 1.0, 1.0)], ids=str
)
def test_a_lone_survivor_has_an_infinite_margin(settings):
    logits = normal(1, 300, dtype=torch.float32)
    token, _, margin = sampled(fused, logits, [settings], True)[1][0]
    assert (token, margin) == (logits.argmax().item(), torch.inf)


def test_sampling_without_keeping_the_token():
    logits, spans = normal(2, 50, dtype=torch.float32), integers([(0, 3, 1, 0), (0, 4, 1, 1)])
    table = make_table([PLAIN])
    actual, expected = torch.empty(2, 2, 3, device=DEVICE)
    fused.sample(logits, spans, table, None, actual, False)
    reference.sample(logits, spans, table, None, expected, False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_ties():
    logits = torch.full((3, 2100), -1.0, dtype=torch.float16, device=DEVICE)
    logits[:, [2060, 1030, 6]] = torch.tensor([0.0, -0.0, -0.0]).to(logits)
    logits[:, 100:1000] = -torch.inf
    check_sample(logits, [GREEDY, (1.0, 1, 1.0, 0.0), (1.0, 5000, 1e-3, 0.0)], True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_still_give_a_token_of_the_vocabulary():
    logits = torch.full((2, 50), torch.nan, dtype=torch.float16, device=DEVICE)
    _, out = sampled(fused, logits, [GREEDY, FILTERS[-1]], True)
    assert all(0 <= token < 50 for token in out[:, 0])


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("rows", [1, 6, 258])
def test_a_real_vocabulary(dtype, rows):
    settings = [(0.8, 50, 0.9, 0.0), GREEDY, PLAIN, *FILTERS] * rows
    check_sample(3 * normal(rows, 151_936, dtype=dtype), settings[:rows], True)


@every_dtype
@pytest.mark.parametrize("used", ["m", "b", "p", "mbp"])
def test_processed_logits_and_their_samples(dtype, used):
    """Spans take the rows of the logits and of the tokens out of order, and the last is padding."""
    vocab_size, rng = 2500, torch.Generator().manual_seed(0)
    logits, table = (
        2 * normal(5, vocab_size, dtype=dtype),
        make_table([GREEDY, PLAIN, *FILTERS[:2]]),
    )
    spans = integers([(2, 5000, 0, 4), (0, 1, 0, 0), (3, 513, 0, 2), (0, 0, 0, 0)])
    texts = (torch.randint(60, (4, 5001), generator=rng) * 42).int().to(DEVICE)
    masks = torch.randint(-(2**31), 2**31, (4, 81), generator=rng).int().to(DEVICE)
    penalties = torch.tensor(
        [(1.3, 0.5, 0.01, 700), (0.8, 1, 1, 1), (1, -1, 0.2, 3), (1, 0, 0, 0)], device=DEVICE
    )
    given = masks, normal(4, vocab_size, dtype=torch.float32), penalties
    processors = Processors(
        *(each if n in used else None for n, each in zip("mbp", given, strict=True))
    )

    def results(operations):
        tokens, out = texts.clone(), torch.zeros(4, 3, device=DEVICE)
        scores = operations.process_logits(logits, spans, tokens, processors)
        operations.sample(scores, spans, table, tokens, out, True, logits)
        assert torch.equal(tokens[spans[:3, 0], spans[:3, 1]], out[:3, 0].int())
        assert tokens[0, 0] == texts[0, 0]
        return scores, out, tokens

    torch.testing.assert_close(results(fused), results(reference), rtol=1e-5, atol=1e-4)
