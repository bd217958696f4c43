"""Constrain answers with a grammar, a schema, a regex and a list of choices, all in one batch."""

import asyncio

import llamaaddon

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}


async def main() -> None:
    async with llamaaddon.Engine(context_size=256) as llm:
        answers = await asyncio.gather(
            llm.chat("Is the sky blue?", grammar='root ::= ("Yes" | "No") "."'),
            llm.chat("Describe the capital of Portugal as JSON.", schema=CITY),
            llm.chat("In which year did people first land on the Moon?", regex=r"19\d\d"),
            llm.chat("Is 'I love it' positive or negative?", choices=["positive", "negative"]),
        )
    for answer in answers:
        print(repr(answer.value))


if __name__ == "__main__":
    asyncio.run(main())
