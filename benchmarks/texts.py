"""What the subjects are asked."""

# Each begins with another word, so that concurrent streams share no prefix.
OPENINGS = (
    "Once upon a time there lived a miller who kept",
    "The history of the printing press begins with a",
    "Photosynthesis is the process by which green plants turn",
    "When the train finally arrived at the coast, nobody",
    "Here is how to bake a simple loaf of bread",
    "Many programmers learn their first language by copying small",
    "In the middle of the night the harbour lights",
    "Dear neighbours, we are writing to tell you about",
)

PASSAGE = (
    "The village library opens at nine on weekdays and at ten on Saturdays. Members may borrow six books "
    "for three weeks, and can renew them twice by telephone. The reading room on the first floor has twelve "
    "desks, two computers and a view of the river. Children meet there every Tuesday for an hour of stories. "
    "In winter the building closes early, because the old boiler cannot keep the rooms warm after dark."
)
EDIT = f"Repeat this text exactly.\n\n{PASSAGE}"
SOURCE = '''def overdue_fees(loans, today, daily_rate=0.2):
    """Return what each member owes for books that are late."""
    fees = {}
    for loan in loans:
        if loan.returned is not None:
            continue
        days_late = (today - loan.due).days
        if days_late > 0:
            fee = min(days_late * daily_rate, loan.book.price)
            fees[loan.member] = fees.get(loan.member, 0) + fee
    return {member: round(total, 2) for member, total in fees.items()}
'''
CODE = f"Add type hints to the signature. Reply with the whole function.\n\n```python\n{SOURCE}```"
PROSE = "Write a short story about a lighthouse keeper."
PROGRAM = "Write a Python class for a cache that evicts the least recently used entry, with docstrings."
JSON = "Describe a person as a JSON object with a name, an age, an address, a job and a list of hobbies."
PICTURE = "What word is written in this picture?"
PICTURE_PROMPT = (
    f"<|im_start|>User:<__media__>{PICTURE}<end_of_utterance>\nAssistant:"  # as SmolVLM's template
)

RECORD = (
    "Extract the customer as JSON.\n\nMaria Keller, 34, is a nurse in Graz, Austria. "
    "Her email is maria@example.org and she is subscribed."
)
_FIELDS = {
    "first_name": "string",
    "last_name": "string",
    "age": "integer",
    "occupation": "string",
    "city": "string",
    "country": "string",
    "email": "string",
    "is_subscribed": "boolean",
}
RECORD_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
    "additionalProperties": False,
}


def sentences(count: int, shortest: int, longest: int) -> list[str]:
    """Texts with every number of words in that range, in no order."""
    words = PASSAGE.split() * 2
    lengths = (shortest + number * 7 % (longest + 1 - shortest) for number in range(count))
    return [" ".join(words[number % 29 :][:length]) for number, length in enumerate(lengths)]
