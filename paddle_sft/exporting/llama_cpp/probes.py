"""Model-written texts and conversations on which tokenizers and templates tend to differ."""

from paddle_sft.data.chat.conversation import Call, Conversation, Message
from paddle_sft.files import Json

TEXTS = {
    "English": "I'LL ask Dr. O'Neil: isn't the 1234567th ferry (№ 42) due at 09:15?  "
    'It\'s "late" ... café, naïve, $3.50!',
    "Chinese": "请把2024年的潮汐表翻译成英文。港口在哪里\uff1f谢谢\uff01 こんにちは、안녕하세요 🦙🌊",
    "code": "def highTide(xs, n=1000):\n    if not xs:\n\t\treturn {'a/b': [-1.5e10]}  # TODO\n\n\n"
    '        print(f"{n:>8}");\r\nend',
}
_PLACE: Json = {"type": "string", "description": "The harbour's name, such as 青岛"}
_PARAMETERS: Json = {
    "type": "object",
    "properties": {"port": _PLACE, "days": {"type": "integer", "description": "How far ahead"}},
    "required": ["port"],
}
_TOOLS: list[Json] = [
    {"type": "function", "function": {"name": "get_tide", "description": "Gives the tides.", "parameters": _PARAMETERS}}
]
_SYSTEM, _QUESTION = Message("system", "You answer in one line."), Message("user", "When is high tide in Brest?")
# Mistral's templates take only ids of nine characters.
_CALL = Message("assistant", "", calls=(Call("get_tide", {"port": "Brest", "days": 2}, "call00001"),))
_RESULT = Message("tool", "High tide is at 06:40.", extras={"name": "get_tide", "tool_call_id": "call00001"})

CHATS = {
    **{f"the {name} prompt": Conversation([Message("user", text)]) for name, text in TEXTS.items()},
    "the prompt with a system message": Conversation([_SYSTEM, _QUESTION]),
    "the prompt with several turns": Conversation(
        [_QUESTION, Message("assistant", "At 06:40, 早上."), Message("user", "And in Cork?")]
    ),
    "the prompt with tools": Conversation([_QUESTION], _TOOLS),
    "the prompt with a tool's result": Conversation([_SYSTEM, _QUESTION, _CALL, _RESULT], _TOOLS),
}
