"""A training's result, and its wording for the terminal and the page."""

from stepscope.config.base import Settings
from stepscope.config.medusa_choices import Choice
from stepscope.formatting import format_count, format_percent

SHOWN_TOPS = (1, 5, 10)


class TrainingResult(Settings):
    accuracies: list[list[float]]
    """[head][rank]: how often the token of exactly that rank was right, on held-out prompts."""
    choices: list[Choice]
    """The chosen tree, best choice first."""
    estimated_tokens_per_step: float
    """From replaying the held-out outputs with that tree."""
    training_prompts: int
    training_tokens: int
    held_out_prompts: int
    held_out_tokens: int

    def accuracy_table(self) -> list[list[str]]:
        """The first row is the header."""
        rows = [
            [str(head), *(format_percent(sum(ranks[:top])) for top in SHOWN_TOPS)]
            for head, ranks in enumerate(self.accuracies)
        ]
        return [["Head", *(f"Top {top}" for top in SHOWN_TOPS)], *rows]

    def basis(self) -> str:
        return (
            f"Trained on {format_count(self.training_tokens, 'token')} from "
            f"{format_count(self.training_prompts, 'prompt')}, and measured on "
            f"{self.held_out_tokens:,} from {self.held_out_prompts:,} held out."
        )

    def estimate(self) -> str:
        return (
            f"A tree of {format_count(len(self.choices), 'draft')} gives an estimated "
            f"{self.estimated_tokens_per_step:.2f} tokens a step on the held-out outputs. "
            "Speed was not measured: a step that verifies a tree costs more, so a run with the "
            "heads can be slower than one without. To find out, compare the two on your prompts."
        )
