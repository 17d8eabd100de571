"""A reply taken apart, piece by piece and whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

PartKind = Literal["reasoning", "content", "name", "arguments"]


class Part(NamedTuple):
    """A name is whole, and begins a tool call. The others continue what came before."""

    kind: PartKind
    text: str


class Parser(Protocol):
    def read(self, text: str, ended: bool) -> list[Part]:
        """The parts that this next piece of the reply makes certain."""


@dataclass
class Call:
    name: str
    arguments: str = ""
    """JSON, unless the model broke off or got it wrong."""


@dataclass
class ParsedReply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[Call] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Self:
        """Arguments that go on with an earlier call come first, under no name."""
        reply = cls()
        for kind, text in parts:
            if kind == "reasoning":
                reply.reasoning += text
            elif kind == "content":
                reply.content += text
            elif kind == "name":
                reply.tool_calls.append(Call(text))
            else:
                reply.tool_calls = reply.tool_calls or [Call("")]
                reply.tool_calls[-1].arguments += text
        return reply

    @property
    def remembered(self) -> str:
        """What a chat keeps of it. One that never got past its reasoning leaves that."""
        return self.content or self.reasoning or "\n".join(c.arguments for c in self.tool_calls)
