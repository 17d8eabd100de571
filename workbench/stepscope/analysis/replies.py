"""A recorded answer, taken apart into reasoning, content and tool calls."""

from stepscope.config.requests.chat import ChatSettings
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.replies.parser import parse_reply
from stepscope.models.replies.parts import ParsedReply
from stepscope_storage.run_file.rows import RequestRow


def reply_of(request: RequestRow, text: str) -> ParsedReply:
    settings = request.settings
    if not settings.get("reply_format"):
        return ParsedReply(content=text)
    chat = ChatSettings.parse({n: settings[n] for n in ChatSettings.model_fields if n in settings})
    return parse_reply(text, ReplyFormat.parse(settings["reply_format"]), chat)
