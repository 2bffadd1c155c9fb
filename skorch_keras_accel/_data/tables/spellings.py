"""Patterns that tell what a text looks like. They choose a message, and convert nothing."""

import re

#: What files have in place of a missing number or date.
MISSING_MARK = re.compile(
    r"[-?.*\N{EN DASH}\N{EM DASH}]+|\\N|#?n/?a|n\.a\.|<na>|nan|nat|null|#(?:div/0|value|num|ref)!",
    re.IGNORECASE,
)

_SIGN = r"[-+\N{MINUS SIGN}]?"
_UNIT = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺%]|EUR|USD|GBP|CHF|kr\.?|zł)"
_THOUSANDS = r"\d{1,3}(?:,\d\d)*(?:[.,'\N{RIGHT SINGLE QUOTATION MARK}\s]\d{3})+"
_AMOUNT = rf"(?:(?:{_THOUSANDS}|\d+)(?:[.,]\d+)?|[.,]\d+)(?:[eE][-+]\d+)?"

#: A number in any usual spelling. Accountants put a negative one in parentheses.
NUMBER = re.compile(rf"\(?{_SIGN}(?:{_UNIT}\s?)?{_SIGN}{_AMOUNT}(?:\s?{_UNIT})?\)?")
#: A number as Python writes it.
PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|-?inf")
#: A number before a unit of measurement, which is the pattern's group. "4th" has no unit.
QUANTITY = re.compile(rf"{_SIGN}{_AMOUNT}\s?(?!th$)(°?[^\W\d_]+(?:/[^\W\d_]+)?[23]?\.?)")

_MEASURES = (
    "mg|kgs?|grams?|lbs?|pounds?|oz|ounces?|tons?|tonnes?",
    "mm|cm|km|met(?:er|re)s?|in|inch(?:es)?|ft|feet|yd|mi|miles?",
    "[ck]?m[2²3³]|sq ?(?:ft|m)|ha|acres?|ml|cl|dl|cc|lit(?:er|re)s?|gal|fl ?oz",
    "ms|secs?|seconds?|mins?|minutes?|hrs?|hours?|days?|weeks?|months?|yrs?|years?",
    "km/h|kph|mph|m/s|kmpl|km/kg|mpg|[kmgt]i?b|[kmg]?hz|[km]wh?|b?hp|°[cf]|bn",
)
#: A single letter is a unit or a multiple only in its usual case, since codes end in letters too.
_MEASURE = rf"(?:(?i:{'|'.join(_MEASURES)})|[gtmlLshdWkKMB])\.?"
#: A number, perhaps with a well-known unit, or with several as in "1h 30min".
NUMBER_OR_MEASURE = re.compile(rf"{NUMBER.pattern}|{_SIGN}(?:{_AMOUNT}\s?{_MEASURE}\s?){{1,3}}")
#: Digits with a zero in front, such as a zip code, are a code and no amount.
ZERO_PADDED = re.compile(r"0\d+(?:\.\d+)?")

_YEAR = r"[12]\d{3}"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_ENGLISH_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WORD = r"[^\W\d_]{3,10}\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[ap]m)?"
_DATES = (
    rf"\d{{4}}[-/.]{_MONTH}[-/.]{_DAY}",  # 2021-01-31
    rf"{_DAY}[-/.] ?{_DAY}[-/.] ?{_YEAR}",  # 31.1.2021 or 1/31/2021
    rf"{_DAY}/{_DAY}/\d\d",  # 1/31/21
    r"[0-3]\d[-.][0-3]\d[-.]\d\d",  # 31.01.21, but not the version 3.1.21
    r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:T\d{4,6}Z?)?",  # 20210131
    rf"{_DAY}(?:st|nd|rd|th|\.)?[- /]{_WORD},?[- /]{_YEAR}",  # 31. Januar 2021
    rf"{_DAY}[- /]?{_ENGLISH_MONTH}[- /]?(?:{_YEAR}|\d\d)",  # 31-Jan-21 or 31JAN2021
    rf"{_ENGLISH_MONTH}[- /]{_DAY}(?:st|nd|rd|th)?,?[- /]{_YEAR}",  # January 31, 2021
    rf"{_ENGLISH_MONTH} +{_DAY} {_CLOCK}.* {_YEAR}",  # Jan 31 12:00:00 2021
    rf"{_YEAR}[- /]{_ENGLISH_MONTH}(?:[- /]{_DAY})?",  # 2021-Jan-31
    rf"{_YEAR}[-/](?:0[1-9]|1[0-2])|{_MONTH}/{_YEAR}",  # 2021-01 or 1/2021
    rf"{_ENGLISH_MONTH}(?:[- /]{_YEAR}|-\d\d)",  # Jan 2021 or Jan-21
    rf"{_YEAR}年{_MONTH}月{_DAY}日",
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "

#: A date in any usual spelling, perhaps after a weekday and before a time.
DATE = re.compile(rf"(?:{_WEEKDAY})?(?:{'|'.join(_DATES)})(?:(?:T|,? +){_CLOCK}.*)?", re.IGNORECASE)
#: A date, or what may be one: 3.1.21 may be a version, and 9-May a spreadsheet's take on "5-9".
POSSIBLE_DATE = re.compile(
    rf"{DATE.pattern}|{_DAY}[-.]{_DAY}[-.]\d\d"
    rf"|{_DAY}\.?[- /]{_ENGLISH_MONTH}|{_ENGLISH_MONTH}[- /]{_DAY}",
    re.IGNORECASE,
)
TIME = re.compile(rf"(?:-?\d+ days?,? \+?)?{_CLOCK}", re.IGNORECASE)
