"""Schemas of the kind that people write: tool arguments, configuration, recursion and Pydantic models."""

import datetime
import enum
import ipaddress
import uuid
from typing import Annotated, Literal

from pydantic import UUID4, BaseModel, ConfigDict, Field

STRING, INTEGER, NUMBER, BOOLEAN, NULL = (
    {"type": kind} for kind in ("string", "integer", "number", "boolean", "null")
)


def record(optional=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [key for key in properties if key not in optional],
    }


def text(longest=16, **more):
    return STRING | {"maxLength": longest} | more


def formatted(name):
    return STRING | {"format": name}


def matching(pattern):
    return STRING | {"pattern": pattern}


def whole(low, high, **more):
    return INTEGER | {"minimum": low, "maximum": high} | more


def listing(items, most=3, **more):
    return {"type": "array", "items": items, "maxItems": most} | more


def one_of(*values):
    return {"enum": list(values)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


class Priority(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=120, description="In years")


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: str = Field(min_length=1, max_length=20)
    postcode: str = Field(pattern=r"^\d{5}$")


class Customer(BaseModel):
    person: Person
    billing: Address = Field(description="Where invoices go")
    shipping: Address | None = None


class Ticket(BaseModel):
    id: UUID4
    priority: Priority = Priority.LOW
    due: datetime.date
    labels: list[Literal["bug", "docs"]] = Field(max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    trained: bool


class Owner(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=2)


class Comment(BaseModel):
    likes: int
    replies: list["Comment"] = Field(default=[], max_length=2)


class Reading(BaseModel):
    at: datetime.datetime
    lasted: datetime.timedelta
    position: tuple[float, float]


class Device(BaseModel):
    serial: uuid.UUID = Field(alias="serialNumber")
    address: ipaddress.IPv4Address
    counters: dict[str, int] = Field(max_length=2)


class Verdict(BaseModel):
    label: Literal["spam", "ham"] | None
    score: float = Field(gt=0, lt=1)
    detail: int | bool | None = None


SCHEMAS = {
    **{
        kind.__name__: kind
        for kind in (Person, Address, Customer, Ticket, Owner, Comment, Reading, Device, Verdict)
    },
    "weather": record(["unit"], city=STRING, unit=one_of("celsius", "fahrenheit")),
    "search": record(["limit"], query=text(30, minLength=3), limit=whole(1, 50, default=10)),
    "send mail": record(["cc"], to=formatted("email"), cc=listing(formatted("email"), 1), subject=text()),
    "book meeting": record(
        day=formatted("date"), start=formatted("time"), minutes=whole(15, 120, multipleOf=15)
    ),
    "transfer": record(
        amount=NUMBER | {"exclusiveMinimum": 0, "maximum": 1e4}, currency=matching("^[A-Z]{3}$")
    ),
    "fetch": record(method=one_of("GET", "POST"), url=formatted("uri") | {"maxLength": 30}),
    "no arguments": record() | {"additionalProperties": False},
    "tool call": {
        "oneOf": [
            record(name={"const": "add"}, arguments=record(a=INTEGER, b=INTEGER)),
            record(name={"const": "say"}, arguments=record(words=text())),
        ]
    },
    "payment": {
        "oneOf": [record(card=matching(r"^\d{4}( \d{4}){3}$")), record(iban=matching(r"^[A-Z]{2}\d{8}$"))]
    },
    "either contact": record(["phone", "fax"], phone=matching(r"^\+?\d{7,9}$"), fax=whole(0, 999))
    | {"anyOf": [{"required": ["phone"]}, {"required": ["fax"]}]},
    "server": record(
        ["tls"], host=formatted("hostname") | {"maxLength": 20}, port=whole(1, 65535), tls=BOOLEAN
    ),
    "interface": record(v4=formatted("ipv4"), v6={"anyOf": [formatted("ipv6"), NULL]}),
    "package": record(
        name=matching("^[a-z][a-z0-9-]{1,12}$"), version=matching(r"^\d\.\d{1,2}\.\d(-rc\d)?$")
    ),
    "environment": {
        "type": "object",
        "patternProperties": {"^[A-Z_]{1,8}$": text(8)},
        "additionalProperties": False,
        "maxProperties": 3,
    },
    "feature flags": {
        "type": "object",
        "additionalProperties": BOOLEAN,
        "minProperties": 1,
        "maxProperties": 2,
    },
    "known and free keys": record(name=text(8)) | {"additionalProperties": whole(0, 9), "maxProperties": 3},
    "logging": record(
        ["level", "file"], level=one_of("debug", "info", 10, None), file={"type": ["string", "null"]}
    ),
    "retry": record(
        backoff=NUMBER | {"minimum": 0.5, "maximum": 8, "multipleOf": 0.5}, wait=formatted("duration")
    ),
    "theme": record(colour=matching("^#[0-9a-fA-F]{6}$"), opacity=NUMBER | {"minimum": 0, "maximum": 1}),
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"id": INTEGER | {"format": "int32"}},
        **record(
            pair={"type": "array", "items": [{"$ref": "#/definitions/id"}, BOOLEAN], "additionalItems": False}
        ),
    },
    "draft 4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        **record(rate=whole(0, 3, exclusiveMinimum=True, exclusiveMaximum=True)),
    },
    "inheritance": {
        "$defs": {"base": record(id=whole(1, 99))},
        "allOf": [ref("base"), record(owner=record(name=text(8)))],
    },
    "narrowed": {
        "$defs": {"base": record(size=whole(0, 99))},
        **ref("base"),
        "properties": {"size": {"minimum": 90}},
    },
    "linked list": record(value=whole(0, 9), next={"anyOf": [{"$ref": "#"}, NULL]}),
    "expression": {
        "$defs": {
            "term": {"anyOf": [whole(-9, 9), ref("sum")]},
            "sum": record(op=one_of("+", "*"), left=ref("term"), right=whole(0, 9)),
        },
        **ref("sum"),
    },
    "folder": {
        "$defs": {"node": record(["inside"], name=text(8), inside=listing(ref("node"), 2))},
        **ref("node"),
    },
    "point": record(
        type={"const": "Point"},
        coordinates={
            "type": "array",
            "prefixItems": [whole(-180, 180), whole(-90, 90)],
            "items": False,
            "minItems": 2,
        },
    ),
    "matrix": listing(listing(whole(-1, 1), 2, minItems=2), 2, minItems=2),
    "entities": listing(record(span=text(10), type=one_of("person", "place")), 2, minItems=1),
    "order": record(lines=listing(record(sku=matching(r"^\w{3}-\d\d$"), count=whole(1, 9)), 2), paid=BOOLEAN),
    "sentiment": one_of("positive", "negative", "neutral"),
    "rating": whole(1, 5),
    "temperature": NUMBER | {"minimum": -40.5, "exclusiveMaximum": -0.25},
    "size or name": {"oneOf": [whole(0, 9), whole(100, 109), text(5), listing(BOOLEAN)]},
    "other scripts": record(größe=one_of("groß", "小", "😀"), **{'say "hi"\n': {"const": {"a": [1, None]}}}),
    "keyword names": record(
        type=text(5), required=BOOLEAN, format=one_of("pdf"), properties=record(items=NULL)
    ),
    "attachment": record(
        data=text(12, contentEncoding="base64"), at=formatted("json-pointer") | {"maxLength": 9}
    ),
    "unanchored": record(note=text(10, pattern=r"\d"), link=formatted("uri-reference") | {"maxLength": 12}),
}
