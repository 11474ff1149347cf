"""Precision plans, and their files."""

from pathlib import Path

import pytest

from foveal import InvalidArgumentError, PrecisionPlan, UnsupportedError
from foveal._plan import precisions_for
from support.refusals import refusal

SAMPLE = Path(__file__).parent / "data" / "plan_v1.json"
PLAN = PrecisionPlan({"blocks.0.attn1": "fast", "blocks.1": "exact"}, "balanced")
MODULES = {
    "": "balanced",
    "blocks.0.attn1": "fast",
    "blocks.0.attn2": "balanced",
    "blocks.1": "exact",
    "blocks.1.attn1": "exact",
    "blocks.10.attn1": "balanced",
}


def test_the_stored_sample_opens_and_is_what_save_writes(tmp_path):
    assert PrecisionPlan.load(SAMPLE) == PLAN
    PLAN.save(tmp_path / "plan")
    assert (tmp_path / "plan").read_text() == SAMPLE.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("case", [str, str.upper, str.title])
def test_an_edited_file_means_the_same(tmp_path, encoding, case):
    text = case(SAMPLE.read_text()).replace("\n", "\r\n")
    (tmp_path / "plan").write_bytes(text.encode(encoding))
    assert precisions_for(PrecisionPlan.load(tmp_path / "plan"), MODULES) == MODULES


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ('"fast"', '"fsat"', "layer \"blocks.0.attn1\" is 'fsat'"),
        ('"fast"', "null", 'layer "blocks.0.attn1" is None'),
        ('"balanced"', "8", '"default" is 8'),
        ('"layers"', '"layer"', '"layer" is no key'),
        ('"default"', '"Version"', '"version" is there twice'),
        ("blocks.1", "blocks.0.attn1", '"blocks.0.attn1" is there twice'),
        ('"version": 1,', "", '"version" is missing'),
        (": 1,", ": true,", '"version" is True'),
        ('"exact"', '"exact",', "not JSON"),
        (SAMPLE.read_text(), '{"version": 1, "layers": ["a"]}', "\"layers\" is ['a']"),
        (SAMPLE.read_text(), "[]", "no JSON object"),
    ],
    ids=lambda text: text[:16],
)
def test_a_wrong_file_names_the_key(tmp_path, old, new, phrase):
    (tmp_path / "plan").write_text(SAMPLE.read_text().replace(old, new))
    with refusal(InvalidArgumentError, str(tmp_path), phrase):
        PrecisionPlan.load(tmp_path / "plan")


def test_a_later_version_is_not_guessed_at(tmp_path):
    (tmp_path / "plan").write_text('{"version": 2, "heads": {}}')
    with refusal(UnsupportedError, '"version" is 2'):
        PrecisionPlan.load(tmp_path / "plan")


def test_letter_case_tells_layers_apart_only_if_the_model_does():
    plan = PrecisionPlan({"attn": "fast", "ATTN": "balanced"})
    assert precisions_for(plan, ["attn", "ATTN"]) == plan.layers
    with refusal(InvalidArgumentError, '"ATTN" is there twice'):
        precisions_for(plan, ["attn"])
