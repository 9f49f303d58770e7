"""Claims about the yes-or-no fields of documents in JSON."""

import json
import time

import pytest

from counterpoint.checking.fields import FieldIndex
from counterpoint.checking.overlap import find_overlap
from counterpoint.checking.sources import DocumentIndex
from counterpoint.words import find_words

HOTEL = {
    "name": "The Old Mill",
    "HotelOutdoorPool": False,
    "HotelRoomService": True,
    "has_balcony": True,
    "sauna": None,
    "pets allowed": False,
    "wifi": "no",
    "classy": False,
    "not_smoking": False,
    "rooms": [{"cot": True}, {"cot": False}],
}


def compare(claim, document=None):
    return FieldIndex([document or json.dumps(HOTEL)]).compare(find_words(claim))


@pytest.mark.parametrize("write", [json.dumps, repr, lambda record: json.dumps(record, indent=4)])
@pytest.mark.parametrize(
    "claim",
    [
        "The hotel has an outdoor pool.",
        "It doesn't offer room service.",
        "Room service is not offered.",
        "It lacks a balcony.",
        "It has a sauna.",
        "It has no sauna.",
        "It has no lift and has an outdoor pool.",
        "Pets are allowed.",
        "It has wifi.",
        "There is no lift, but there are outdoor pools.",
    ],
)
def test_a_field_that_says_otherwise_or_nothing_disagrees(claim, write):
    assert compare(claim, write(HOTEL)).disagrees


@pytest.mark.parametrize(
    "claim",
    [
        "It has no outdoor pool.",
        "An outdoor pool isn't available.",
        "It has room service and no outdoor pool.",
        "It has no outdoor pool, but it has a balcony.",
        "It has an indoor pool.",
        "It is a classic hotel.",
        "Smoking is allowed.",
        "One room has a cot.",
        "One room has no cot.",
    ],
)
def test_other_claims_do_not(claim):
    assert not compare(claim).disagrees


def test_the_words_for_a_field_that_agrees_are_confirmed():
    assert {word.form for word in compare("It has roomservice and a garden.").confirmed} == {"roomservice"}


def test_check_tells_a_claim_from_its_opposite(llm):
    record = json.dumps({"outdoor_pool": False, "room_service": True})
    denied, asserted = llm.check("No outdoor pool. Outdoor pool. ", context=record).sentences
    assert asserted.support <= 0.45 < denied.support


@pytest.mark.parametrize(
    ("claim", "is_altered"),
    [
        ("With room service, guests may not bring their dogs.", True),
        ("With no outdoor pool, guests may not bring their dogs.", True),
        ("With room service, guests may bring their dogs.", False),
        ("With no outdoor pool, guests may bring their dogs.", False),
        ("No outdoor pool.", False),
    ],
)
def test_a_field_excuses_only_the_negation_that_it_bears_out(claim, is_altered):
    record = json.dumps({"outdoor_pool": False, "room_service": True})
    prose = (
        "With room service, guests may bring their dogs. With no outdoor pool, guests may bring their dogs."
    )
    index = DocumentIndex({0: record, 1: prose})
    assert find_overlap(index, claim, find_words(claim), []).alters_source == is_altered


def test_many_fields_do_not_slow_each_claim():
    letters = str.maketrans("0123456789", "abcdefghij")
    index = FieldIndex([json.dumps({str(number).translate(letters): True for number in range(20_000)})])
    claim, start = find_words("It has an outdoor pool and no room service."), time.process_time()
    assert not any(index.compare(claim).disagrees for _ in range(1000))
    assert time.process_time() - start < 2
