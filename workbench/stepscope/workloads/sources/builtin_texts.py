"""The prompts of the built-in workloads."""

QUESTIONS = (
    "Why is the sky blue?",
    "How does bread rise?",
    "What causes the tides?",
    "How do bees make honey?",
    "Why do leaves turn red?",
    "What is a prime number?",
    "How does a compass work?",
    "Explain how rain forms.",
    "Name a large desert.",
    "Why does ice float?",
    "Tell a story about a lighthouse.",
    "What is an octave?",
    "How do I brew green tea?",
    "Why do cats purr?",
    "Describe a coral reef.",
)

HOUSE_RULES = (
    "You answer visitors' questions at the desk of a town library. Be brief and friendly, and "
    "use only these facts. The library opens at nine and closes at six from Monday to Friday. On "
    "Saturday it opens at ten and closes at two. It is closed on Sunday. A card is free for "
    "anyone who lives in the town and brings proof of address. A member may borrow twelve books "
    "at a time and keep them for three weeks. A loan can be renewed twice, unless someone else "
    "has asked for the book. A late book costs ten cents a day, up to five dollars. Books can be "
    "returned at any hour through the slot beside the main door. The children's room is on the "
    "ground floor, and story time is on Wednesday at eleven. The quiet study room is on the "
    "second floor. Printing costs five cents a page. The wireless network is open to all and "
    "needs no password. Drinks with a lid are allowed, but food is not. Dogs must wait outside, "
    "except for guide dogs. If these facts do not answer a question, say so."
)

VISITOR_QUESTIONS = (
    "When do you close on Saturday?",
    "How many books may I borrow?",
    "What does a late book cost?",
    "Where can I study quietly?",
    "May I bring my dog?",
    "How do I get a card?",
    "When is story time?",
    "Can I print here?",
)

_SKIES = ("clear", "cloudy", "foggy", "rainy", "stormy")
_WINDS = ("north", "east", "south", "west")


def summary_request(notes: int) -> str:
    """A prompt that grows by some 25 tokens with each note."""
    return "\n".join(("Sum up this log in one sentence.", *map(_note, range(1, notes + 1))))


def copy_request(day: int) -> str:
    return f"Repeat these two lines exactly.\n{_note(day)}\n{_note(day + 1)}"


def _note(day: int) -> str:
    return (
        f"Day {day}: a {_SKIES[day * 3 % 5]} morning, wind from the {_WINDS[day % 4]}, "
        f"and {day * 7 % 11 + 2} boats left the harbour."
    )
