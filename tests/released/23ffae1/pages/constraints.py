from pydantic import BaseModel, Field

import llamaaddon


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)


with llamaaddon.SyncEngine() as llm:
    print(llm.chat("Invent a person, as JSON.", schema=Person).value.name)
    print(llm.chat("Is a rose an animal or a plant?", choices=["Animal", "Plant"]).value)
    print(llm.complete("The year was", regex=r" \d{4}").value)
    print(llm.chat("Is the sea wet?", grammar='root ::= "yes" | "no"').value)
