"""Inferring the role of a column from its name, and the type of a value from its text."""

import re
from functools import lru_cache
from itertools import pairwise

_ID = "(id|no|nr|num|number|code|key|uuid|guid|idx|ref)"
_TIME = "(date|time|datetime|timestamp|ts|dt|at|on)"
_ITEM = "(item|product|prod|movie|film|article|book|track|song|artist|game|video|goods|business)"
_ORDER = "(session|order|invoice|basket|cart|transaction|receipt|bill|visit|playlist)"
_PATTERNS = {
    "user": f"(user|customer|cust|client|member|visitor|buyer|shopper|reviewer|account){_ID}?"
    f"|uid|username|{_ORDER}{_ID}?",
    "item": f"{_ITEM}{_ID}?|iid|stockcode|(lineitem|product|variant)?sku{_ID}?|isbn(10|13)?"
    "|(parent)?asin|ean|upc|gtin|barcode",
    "time": f"({_ORDER}|event|purchase|purchased|created|ordered|review|unixreview|unix|rating"
    f"|rated|view|viewed|click|sale|sales){_TIME}(utc|ms)?"
    "|(date|time|datetime|timestamp|ts)(utc|ms)?|tdat",
    "name": f"({_ITEM}|lineitem)?(name|title|description)",
    "category": f"{_ITEM}?(category|categories|genre|genres|class|department)(name)?",
}
_ITEM_LIST = f"({_ITEM}|sku){_ID}?(s|list|seq|sequence)|history|sequence"
_RARE_PATTERNS = {
    "user": f"(trans|txn|tid){_ID}?",
    "item": f"aid|{_ITEM_LIST}",
    "time": "timestamps|times|dates",
}
_ACTION = "(event|behaviou?r|action|activity|interaction|feedback|engagement)"
_EVENT = f"(user|customer|ecom|ecommerce)?{_ACTION}(type|name|kind)?"
_QUANTITY = (
    f"({_ITEM}|{_ORDER}|line|lineitem|orderitem|orderline|sales?|net)?"
    "(quantity|qty|units|menge|anzahl|cantidad|quantit[eéà]|quantidade|aantal|数量)"
    "(ordered|sold|purchased|bought)?|(ordered|sold|purchased)(quantity|qty|units)"
)
_BRAND = "(brand|manufacturer|vendor)(name)?"
_DESCRIPTION = "(short|long)?(description|desc|summary|overview|synopsis|abstract)"
_LABEL = (
    "label|target|y|rating|(is|has|was)?(click|purchase|bought|buy|like|convert|positive)(e?d)?"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"([a-z]+,? )?((19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?(?P<sep>[-/.])\d\d?(?P=sep)(19|20)?\d\d"
    rf"|\d\d?[- ]{_MONTH},?[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}}|\d{{4}}年\d\d?月\d\d?日)"
    "($|[ T,])",
    re.IGNORECASE,
)
NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
TRUE, FALSE = {"1", "1.0", "true", "t", "yes", "y"}, {"0", "0.0", "-1", "false", "f", "no", "n"}


@lru_cache(maxsize=10_000)
def infer_column_role(name: str) -> str | None:
    """Return `user`, `item`, `time`, `name` or `category` for a conventional name of that role."""
    return next((role for role, pattern in _PATTERNS.items() if _matches(pattern, name)), None)


def guess_column_role(name: str) -> str | None:
    """Return the role of a column as `infer_column_role` does, but also accept rare names."""
    rare_roles = (role for role, pattern in _RARE_PATTERNS.items() if _matches(pattern, name))
    return infer_column_role(name) or next(rare_roles, None)


def is_item_list_column(name: str) -> bool:
    return _matches(_ITEM_LIST, name)


def is_order_column(name: str) -> bool:
    return _matches(f"{_ORDER}{_ID}?", name)


def is_event_column(name: str) -> bool:
    return _matches(_EVENT, name)


def is_time_column(name: str) -> bool:
    """Return whether a column that is known to order events is named like a date or a time."""
    pattern = "date|time|day|when|created|datum|zeit|fecha|^data$|日期|时间"
    return infer_column_role(name) == "time" or bool(re.search(pattern, fold_column_name(name)))


def is_quantity_column(name: str) -> bool:
    return _matches(_QUANTITY, name)


def may_be_event_column(name: str) -> bool:
    """Also accept `type`, `events` and `hits.eventInfo.eventAction`, whose values must decide."""
    return _matches(f"(.*{_ACTION}(type|name|kind)?|{_ORDER}?type|kind)s?", name)


def is_feature_column(name: str) -> bool:
    return _matches(f"{_ITEM}?({_BRAND}|{_DESCRIPTION})", name)


def is_description_column(name: str) -> bool:
    return _matches(f"({_ITEM}|lineitem)?{_DESCRIPTION}", name)


def is_text_column(name: str) -> bool:
    return infer_column_role(name) == "name" or is_description_column(name)


def is_category_column(name: str) -> bool:
    """Also accept names such as `aisle_id`, whose numbers are codes and not amounts."""
    is_code = re.search(r"[_ ](?i:ids?|code)$|[a-z](Id|ID)s?$", strip_type_suffix(name))
    is_brand_or_tags = _matches(f"{_ITEM}?({_BRAND}|tags)", name)
    return bool(is_code) or is_brand_or_tags or infer_column_role(name) == "category"


def is_vector_column(name: str) -> bool:
    return bool(re.search("emb|vec", fold_column_name(name)))


def is_label_column(name: str) -> bool:
    return _matches(_LABEL, name)


def strip_type_suffix(name: str) -> str:
    """Remove a RecBole type, as in `user_id:token`."""
    return re.sub(r":(token|float)(_seq)?$", "", name)


def fold_column_name(name: str) -> str:
    """Return the name in lower case, without punctuation or a RecBole type."""
    return re.sub(r"[\W_]", "", strip_type_suffix(name).lower())


def _matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, fold_column_name(name)))


def looks_like_date(value: str) -> bool:
    return bool(_DATE.match(value))


def looks_like_timestamp(value: str) -> bool:
    """Recognise an epoch time from 1995 to 2039, in s to ns, or a date such as 20240131."""
    epoch = r"([89]\d{8}|(1\d|2[01])\d{8})((\d{3}){0,3}|\.\d+)"
    compact = r"(199|20[0-3])\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?"
    return bool(re.fullmatch(f"{epoch}|{compact}", value))


def is_row_counter(values: list[str], allow_restarts: bool = False) -> bool:
    """Recognise 0, 1, 2 or 1, 2, 3 and, with `allow_restarts`, also 10, 20, 10, 20, 30."""
    if len(values) < 3 or not all(re.fullmatch("[0-9]{1,9}", value) for value in values):
        return False
    numbers = list(map(int, values))
    first, step = numbers[0], max(numbers[0], 1)
    steps = [b - a for a, b in pairwise(numbers) if not (allow_restarts and b == first)]
    return first in (0, 1, 10) and set(steps) == {step}
