"""What each JSON Schema `format` means, as keywords that llguidance enforces."""

from __future__ import annotations

from typing import Any

# llguidance's own dates allow 29 February in any year, the year 0 and a 60th second, which validators refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"
_TIME = f"{_LOCAL_TIME}(?:Z|[+-]{_MINUTE})"

_N = "[0-9]{1,6}"  # a million years still fits a timedelta
_CLOCK = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_CALENDAR = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

# Few and short enough that the whole stays within the 253 characters of a host name.
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"
_MAILBOX = rf"(?:{_ATOM}(?:\.?{_ATOM}){{0,31}}|{_ATOM}{{1,20}}(?:\.{_ATOM}{{1,20}}){{0,2}})"  # 64 at most
_HEX = "[0-9A-Fa-f]"
_PLAIN = f"(?:[A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH = f"(?:/(?:{_PLAIN}|[:@])*)*"
_RELATIVE = (
    f"(?://{_PLAIN}*(?::[0-9]*)?{_PATH}|/(?:(?:{_PLAIN}|[:@])+{_PATH})?|(?:{_PLAIN}|@)+{_PATH})?"
    rf"(?:\?(?:{_PLAIN}|[:@/?])*)?(?:#(?:{_PLAIN}|[:@/?])*)?"
)
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_VARIABLE = r"[A-Za-z0-9_]+(?:\*|:[1-9][0-9]{0,2})?"
_TEMPLATE = rf"(?:[A-Za-z0-9._~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
# Regular expressions that every dialect accepts: groups do not nest.
_UNIT = (
    r"(?:[^\\()\[\]{}|*+?^$]|\\[dDwWsS.\\/()\[\]{}|*+?^$]|\[\^?(?:a-z|A-Z|0-9|[A-Za-z0-9_. ]|\\[dws.-])+-?\])"
)
_TIMES = r"(?:[*+?]\??|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\})?"
_REGEX = rf"(?:[|^$]|(?:{_UNIT}|\((?:\?:)?(?:[|^$]|{_UNIT}{_TIMES})*\)){_TIMES})*"
_SIXBITS = "[A-Za-z0-9+/]"


def whole(pattern: str) -> dict[str, Any]:
    return {"pattern": f"^(?:{pattern})$"}


BASE64 = whole(f"(?:{_SIXBITS}{{4}})*(?:{_SIXBITS}[AQgw]==|{_SIXBITS}{{2}}[AEIMQUYcgkosw048]=)?")
# By Pydantic's `tz_constraint`.
LOCAL_FORMATS = {
    name: {"naive": whole(local), None: whole(f"{local}(?:Z|[+-]{_MINUTE})?")}
    for name, local in (("time", _LOCAL_TIME), ("date-time", f"{_DATE}T{_LOCAL_TIME}"))
}
# A key's format has to be a pattern.
KEY_FORMATS = {"uuid": whole(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}")}

FORMATS: dict[str, dict[str, Any]] = {
    "date": whole(_DATE),
    "time": whole(_TIME),
    "date-time": whole(f"{_DATE}T{_TIME}"),
    "duration": whole(f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|{_N}W)"),
    "email": whole(rf"{_MAILBOX}@(?:{_LABEL}\.){{1,4}}[A-Za-z]{{2,20}}"),
    "hostname": whole(rf"{_LABEL}(?:\.{_LABEL}){{0,5}}"),
    "json-pointer": whole(_POINTER),
    "relative-json-pointer": whole(f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})"),
    "uri-reference": {"anyOf": [{"format": "uri"}, whole(_RELATIVE)]},
    "uri-template": whole(_TEMPLATE),
    "regex": whole(_REGEX),
    **{name: {"format": name} for name in ("ipv4", "ipv6", "uri", "uuid")},
    # Pydantic's and OpenAPI's.
    **{
        f"uuid{version}": whole(
            f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}"
        )
        for version in range(1, 9)
    },
    "byte": BASE64,
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -(2**53), "maximum": 2**53},
    "base64": BASE64,
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# Of these, the part that is ASCII; and the names of draft 3.
FORMATS |= {
    name: FORMATS[same]
    for name, same in {
        "idn-email": "email",
        "idn-hostname": "hostname",
        "iri": "uri",
        "iri-reference": "uri-reference",
        "name-email": "email",
        "host-name": "hostname",
        "ip-address": "ipv4",
    }.items()
}
