"""A chat's messages, its tools, and the settings that reach its template."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from stepscope.config.base import Settings
from stepscope.config.requests.json_values import from_text, unset_if_empty
from stepscope.errors import InputError

ROLES = ("system", "user", "assistant", "tool")
TOOL_CHOICES = ("auto", "none", "required")
TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"
MAX_TOOLS = 512
MAX_IMAGES = 16
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")

JsonObject = dict[str, JsonValue]
Tool = dict[str, Any]
"""In OpenAI's format: {"type": "function", "function": {"name", "description", "parameters"}}."""
Chat = list[dict[str, Any]]
"""Dumps of `Message`."""


class ToolCall(Settings):
    id: str = ""
    name: str
    arguments: str
    """JSON, as far as the model got it right."""


class MessageImage(Settings):
    at: NonNegativeInt
    """How many characters of the content come before it."""
    url: str

    @field_validator("url")
    @classmethod
    def _refuse_addresses(cls, url: str) -> str:
        if not re.match(r"data:[^,]*;base64,", url):
            raise ValueError(
                "An image must be a data URL, data:image/png;base64,…: Stepscope fetches nothing."
            )
        return url


class Message(Settings):
    role: str
    content: str
    name: str | None = None
    images: tuple[MessageImage, ...] = ()
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None

    @field_validator("role")
    @classmethod
    def _check_role(cls, given: str) -> str:
        """Chat templates drop a message of an unknown role, or write the role out as it is."""
        role = given.strip().lower().replace("developer", "system")
        if role not in ROLES:
            raise ValueError(f"There is no role {given!r}. Use one of {', '.join(ROLES)}.")
        return role

    @model_validator(mode="after")
    def _check_caller(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"A {self.role} message has tool_calls. Only the assistant calls.")
        return self

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A template asks whether a message has a key, whatever its value."""
        return {key: value for key, value in dump(self).items() if value or key == "content"}


def _listed_tools(value: Any) -> Any:
    """A file may hold one tool, or a request's body."""
    return value.get("tools", [value]) if isinstance(value, dict) else value


def _checked_tools(tools: tuple[Tool, ...] | None) -> tuple[Tool, ...] | None:
    """Datasets often list bare functions, which get OpenAI's wrapping."""
    wrapped: dict[str, Tool] = {}
    for tool in tools or ():
        if tool.get("type", "function") != "function":
            raise ValueError(f"A tool has the type {tool['type']!r}. Give only functions.")
        function = tool.get("function", {k: v for k, v in tool.items() if k != "type"})
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and re.fullmatch(TOOL_NAME, name)):
            raise ValueError("Each of the tools needs a name, of letters, digits and _ - . or :.")
        if name in wrapped:
            raise ValueError(f"Two tools are called {name}. Rename one.")
        if not isinstance(function.get("parameters") or {}, dict):
            raise ValueError(f"The parameters of the tool {name} must be a JSON schema.")
        given = {key: value for key, value in function.items() if value is not None}
        wrapped[name] = {"type": "function", "function": given}
    return tuple(wrapped.values()) or None


def _chosen_name(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    function = choice.get("function")
    if not isinstance(function, dict) or function.get("name") in (None, *TOOL_CHOICES):
        raise ValueError(f"tool_choice must be {', '.join(TOOL_CHOICES)}, or name one function.")
    return function["name"]


def _checked_variables(variables: JsonObject | None) -> JsonObject | None:
    if name := next((name for name in _OWN_VARIABLES if name in (variables or ())), None):
        raise ValueError(f"chat_template_kwargs cannot set {name}. Give it as a setting.")
    return variables


class ChatSettings(Settings):
    """Chat"""

    tools: Annotated[
        Annotated[tuple[JsonObject, ...], Field(max_length=MAX_TOOLS)] | None,
        BeforeValidator(_listed_tools),
        BeforeValidator(from_text),
        AfterValidator(_checked_tools),
    ] = Field(
        None, description="Functions that the model may call, in OpenAI's format: a file, or JSON."
    )
    tool_choice: Annotated[str, BeforeValidator(_chosen_name)] = Field(
        "auto", description="auto, none, required, or the name of the tool that must be called."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one answer.")
    chat_template_kwargs: Annotated[
        JsonObject | None,
        BeforeValidator(from_text),
        AfterValidator(unset_if_empty),
        AfterValidator(_checked_variables),
    ] = Field(
        None, description='Variables for the chat template, such as {"enable_thinking": false}.'
    )
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = Field(
        None, description="For the chat template. none turns thinking off, and any other on."
    )
    continue_final_message: bool = Field(
        False, description="Go on with a chat's last message, in place of answering it."
    )

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Each tool's definition, by its name."""
        tools: tuple[Tool, ...] = self.tools or ()
        return {tool["function"]["name"]: tool["function"] for tool in tools}

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def template_variables(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return (implied if effort else {}) | (self.chat_template_kwargs or {})

    def check_tool_choice(self) -> None:
        """Not a validator, since a request may choose among the tools of its run."""
        if self.must_call and not self.tools:
            raise InputError(f"tool_choice is {self.tool_choice!r}, and there are no tools.")
        if self.tool_choice not in (*TOOL_CHOICES, *self.functions):
            raise InputError(
                f"tool_choice is {self.tool_choice!r}, which is not among the tools. "
                f"Name one of them, or give {', '.join(TOOL_CHOICES)}."
            )


PLAIN_CHAT = ChatSettings()
