"""The figures of quality, calculated directly from two transformers models' logits."""

import torch
from torch.distributions import Categorical, kl_divergence


@torch.inference_mode()
def direct_quality(model, other_model, answers):
    """`answers` are pairs of a prompt's token ids and its answer's."""

    def predictions(each):
        rows = [each(torch.tensor([p + a])).logits[0, len(p) - 1 : -1] for p, a in answers]
        return Categorical(logits=torch.cat(rows).double())

    p, q = predictions(model), predictions(other_model)
    tokens = torch.tensor([token for _, answer in answers for token in answer])
    kl = kl_divergence(p, q)
    return {
        "kl_mean": kl.mean().item(),
        "kl_p99": kl.quantile(0.99).item(),
        "top1_agreement": (p.mode == q.mode).double().mean().item(),
        "perplexity_ratio": (p.log_prob(tokens) - q.log_prob(tokens)).mean().exp().item(),
        "tokens": len(tokens),
    }
