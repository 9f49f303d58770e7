"""Claims that keep the documents' words, but change what they say. No model is needed to find these."""

import time

import pytest

from counterpoint.checking.claims import claim_words
from counterpoint.checking.overlap import find_overlap
from counterpoint.checking.sources import DocumentIndex


def is_altered(document, claim):
    return find_overlap(
        DocumentIndex({0: document}), claim, claim_words(claim, 0, len(claim)), []
    ).alters_source


def replaced(sentence):
    """The two sentences that `[old|new]` stands for."""
    before, old, new, after = sentence.replace("[", "|").replace("]", "|").split("|")
    return before + old + after, before + new + after


@pytest.mark.parametrize(
    "sentence",
    [
        "The warranty lasts [two years|one year] from delivery.",
        "Refunds are given within [30|ninety] days.",
        "Refunds are given within [thirty-five|thirty-six] days.",
        "Refunds are given within 30 [days|weeks].",
        "The firm earned $5 [million|billion] last year.",
        "The dose is 5 [mg|g] a day.",
        "A ticket costs [€50|$50] at the door.",
        "A ticket costs [50 euros|$50] at the door.",
        "The team took [second|first] place in Oslo.",
        "See step [3|7] to reset the router.",
        "Sales rose from [10 million to 20|20 million to 10] million.",
        "Adults pay [20 euros and children pay 10|10] euros.",
        "公司有[三|五]百名员工。",
        "The contract was signed in [March|May] by both sides.",
        "The patient has hepatitis [B|A] and needs rest.",
        "The firm is based in [the UK|the US] and sells tea.",
        "The firm is based in [Nigeria|Niger] and sells tea.",
        "[Daniel|Danielle] Smith leads the audit.",
        "[Alice Wong is the CEO and Bob Stone is the CFO|Bob Stone is the CEO].",
        "[Maria Lopez founded the museum in 1990|The museum was founded in 1990 by John Carter].",
        "[The bridge was designed by Maria Lopez|Yes, John Carter designed the bridge].",
        "公司的总部位于[北|南]京。",
        "The drug is [not yet |]approved for children.",
        "The shop [no longer |]offers free shipping.",
        "The plan [doesn't currently cover|covers] dental care.",
        "The plan [covers dental care, but it does not cover vision|does not cover dental care].",
        "The plan [does not cover dental care and does not cover vision|covers dental care].",
        "Pets are [allowed in the garden but are not |]allowed in the rooms.",
        "[None of the|The] passengers were injured.",
        "[There is no evidence that the|The] vaccine causes rashes.",
        "Das Museum ist am Montag [|nicht ]geöffnet.",
        "[The museum is|It is not] open.",
        "The museum [is|is not] in Oslo.",
        "The plan [covers|doesn't cover] dental care.",
        "The shop [will|won't] open in Oslo.",
        "The team [won|never won].",
        "Das Museum öffnet am Montag[| nicht].",
        "Le musée [est|n'est pas] ouvert.",
        "工厂[|没]关闭。",
    ],
)
def test_a_changed_figure_unit_name_or_negation_is_found(sentence):
    document, claim = replaced(sentence)
    assert is_altered(document, claim)
    assert not is_altered(document, document)


@pytest.mark.parametrize(
    "sentence",
    [
        "Refunds are given within [35|thirty-five] days.",
        "The team took [2nd|second] place in Oslo.",
        "The trail is 5 [km|kilometres] long.",
        "A ticket costs [50 dollars|$50] at the door.",
        "The trail is [5 km long and takes 5 hours|5 km long].",
        "The firm is based in the [U.S.|US] and sells tea.",
        "The shop is in Goleta, [CA|California].",
        "It is the largest [Russian|Russia] shipyard.",
        "The band toured [Paris and London|London and Paris] last year.",
        "Adults pay [20 euros and children pay 10|20] euros.",
        "[Adults pay 20 euros and children|Children] pay 10 euros.",
        "[Maria Lopez founded the museum in 1990|The museum was founded in 1990 by Maria Lopez].",
        "The plan [covers dental care, but it |]does not cover vision.",
        "The plan covers dental care[, but it does not cover vision|].",
        "The plan [not only covers dental care but also pays for glasses|covers dental care].",
        "The plan [does not cover|never covers] dental care.",
        "The plan covers dental care[ whether you pay or not|].",
        "[The|No, the] museum closed in 1902.",
        "[Guests who do not smoke|Guests] get a discount.",
    ],
)
def test_another_wording_of_the_same_fact_is_not(sentence):
    assert not is_altered(*replaced(sentence))


@pytest.mark.parametrize("part", ["Oslo sells 5 kg ", "not ", "tea sells and not "])
def test_an_endless_sentence_is_compared_quickly(part):
    start = time.process_time()
    is_altered("Oslo sells 5 kg of tea, and Bergen sells 7 kg.", part * (100_000 // len(part)) + "tea sells")
    assert time.process_time() - start < 5
