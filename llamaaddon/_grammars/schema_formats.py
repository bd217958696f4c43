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
_WORD = "[A-Za-z0-9_%+-]{1,20}"
_HEX = "[0-9A-Fa-f]"
_SEGMENT = f"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})*"
_SIXBITS = "[A-Za-z0-9+/]"


def _whole(pattern: str) -> dict[str, Any]:
    return {"pattern": f"^(?:{pattern})$"}


BASE64 = _whole(f"(?:{_SIXBITS}{{4}})*(?:{_SIXBITS}[AQgw]==|{_SIXBITS}{{2}}[AEIMQUYcgkosw048]=)?")
NAIVE_DATETIME = _whole(f"{_DATE}T{_LOCAL_TIME}")

FORMATS: dict[str, dict[str, Any]] = {
    "date": _whole(_DATE),
    "time": _whole(_TIME),
    "date-time": _whole(f"{_DATE}T{_TIME}"),
    "duration": _whole(f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|{_N}W)"),
    "email": _whole(rf"{_WORD}(?:\.{_WORD}){{0,2}}@(?:{_LABEL}\.){{1,4}}[A-Za-z]{{2,20}}"),
    "hostname": _whole(rf"{_LABEL}(?:\.{_LABEL}){{0,5}}"),
    "json-pointer": _whole("(?:/(?:[^/~]|~[01])*)*"),
    "uri-reference": {"anyOf": [{"format": "uri"}, _whole(f"/?(?:[A-Za-z0-9._~-]{_SEGMENT}/?)*")]},
    **{name: {"format": name} for name in ("ipv4", "ipv6", "uri", "uuid")},
    # Pydantic's and OpenAPI's.
    **{
        f"uuid{version}": _whole(
            f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}"
        )
        for version in range(1, 9)
    },
    "byte": BASE64,
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -(2**53), "maximum": 2**53},
    **{name: {} for name in ("binary", "password", "path", "float", "double")},  # any value of the type
}
