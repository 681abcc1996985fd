"""One declaration of a list option gives its Python keyword, command-line option and HTTP field."""

import argparse
import subprocess
import sys
from collections.abc import Mapping
from typing import Annotated, TypedDict

import pytest
from starlette.exceptions import HTTPException

from recframe.cli.inference import add_list_options, read_list_options
from recframe.data.catalogue import Catalogue
from recframe.errors import UserError
from recframe.inference.options import (
    OPTIONS,
    ItemKeys,
    Option,
    collect_options,
    compute_batch_key,
    validate_options,
)
from recframe.server.schemas import RecommendRequest, create_options_model


class NewKeywords(TypedDict, total=False):
    min_score: Annotated[float, Option("A threshold, in %.", default=0.5, minimum=0, maximum=1)]
    basket: Annotated[ItemKeys | None, Option("Items.", http_limit=2)]
    weights: Annotated[Mapping[str, float] | None, Option("Column weights.", http_limit=1)]


NEW_OPTIONS = collect_options(NewKeywords)


def parse_arguments(*arguments):
    parser = argparse.ArgumentParser()
    add_list_options(parser, NEW_OPTIONS)
    assert "A threshold, in %." in parser.format_help()
    return read_list_options(parser.parse_args(arguments), NEW_OPTIONS, Catalogue(["a", "b"]))


def test_a_declaration_gives_the_command_line_option_and_the_http_field(tmp_path):
    (tmp_path / "basket").write_text("a\nb\n")
    expected = {"min_score": 0.25, "basket": ["a", "b"], "weights": {"margin": 0.3}}
    arguments = "--min-score=0.25", f"--basket={tmp_path / 'basket'}", "--weights=margin=0.3"
    assert parse_arguments(*arguments) == expected
    model = create_options_model(NEW_OPTIONS)
    body = b'{"min_score": 0.25, "basket": ["a", "b"], "weights": {"margin": 0.3}}'
    assert model.from_json(body).model_dump() == expected
    assert model.from_query_string(b"basket=a").basket == ["a"]
    defaults = {"min_score": 0.5, "basket": None, "weights": None}
    assert model().model_dump() == parse_arguments() == defaults


@pytest.mark.parametrize(
    "body", [b'{"min_score": 2}', b'{"basket": [1, 2, 3]}', b'{"weights": {"a": 1, "b": 1}}']
)
def test_declared_limits_hold_over_http(body):
    with pytest.raises(HTTPException, match="422"):
        create_options_model(NEW_OPTIONS).from_json(body)


@pytest.mark.parametrize("text", ["margin", "margin=high"])
def test_a_malformed_pair_is_rejected(text):
    with pytest.raises(UserError, match=f"weights takes KEY=FLOAT, not '{text}'"):
        parse_arguments("--weights", text)


def test_a_request_has_every_option_except_the_servers():
    assert OPTIONS.keys() - RecommendRequest.model_fields.keys() == {"item_file", "item_column"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"k": 0}, "k must be between 1 and 10,000, not 0"),
        ({"diversity": float("nan")}, "diversity must be a finite number, not nan"),
        ({"max_repeats": -1}, "max_repeats must be 0 or more, not -1"),
        ({"filter": []}, "Did you mean 'filters'"),
    ],
)
def test_invalid_options_are_rejected(values, cause):
    with pytest.raises(UserError, match=cause):
        validate_options(values)


def test_only_candidate_options_may_differ_within_a_batch():
    def compute_key(**values):
        return compute_batch_key(validate_options(values))

    assert compute_key() == compute_key(k=10, only=["a"], exclude=["b"], filters=["stock>0"])
    keys = [compute_key(**{name: 1}) for name in ("k", "diversity", "max_repeats", "explain")]
    assert len({compute_key(), *keys}) == 5


def test_the_commands_parse_arguments_without_heavy_imports():
    script = (
        "import sys, recframe.cli.inference, recframe.cli.serving;"
        "print(*{'torch', 'pyarrow', 'duckdb', 'fastapi', 'scipy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "0.2"])
@pytest.mark.parametrize("name", ["diversity", "max_repeats"])
def test_a_numeric_option_must_be_a_finite_number(name, value):
    with pytest.raises(UserError, match=f"{name} must be a finite number"):
        validate_options({name: value})
