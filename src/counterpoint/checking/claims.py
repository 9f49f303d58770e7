"""Tells the sentences that claim something from greetings, refusals and questions back to the user.

A sentence that is passed over here counts as supported, so each rule is narrow, and a doubt makes it a claim.
"""

from collections.abc import Container, Sequence

import regex

from counterpoint.checking.declining import declines
from counterpoint.words import Word, find_words, folded

_COURTESIES = (
    r"(hello|hi|hey|greetings|welcome|good (morning|afternoon|evening|day)|(good)?bye)( there| everyone)?",
    r"sure( thing)?|certainly|of course|ok(ay)?|alright|no problem|my pleasure|good luck|enjoy",
    r"(thanks|thank you)( (so|very) much)?( for (asking|(the|your) \w+|reaching out|waiting))?",
    r"you( a|')re (very )?welcome|(that( i|')s a )?(great|good) question|have a (nice|great|good) day",
    r"(i( a|')m )?(so |very )?sorry|(i|we) apologi[sz]e( for (the|any) \w+)?",
    r"(i('d| would|'ll| will) be |i( a|')m )?(happy|glad) to (help|assist)( you)?( with that)?",
    r"(i )?hope (this|that|it) (\w+ )?(helps|is helpful)( you)?",
    r"(please )?(let me know|feel free to (ask|reach out)|do not hesitate to ask)"
    r"( if you (have|need)( \w+){1,7})?",
    r"if you (have|need)( \w+){1,4}",
    r"hallo|guten (tag|morgen|abend)|danke( schön)?|vielen dank|gern(e| geschehen)?|natürlich",
    r"hola|buen[oa]s (días|tardes)|(muchas )?gracias|de nada|claro|por supuesto|olá|obrigad[oa]",
    r"bonjour|bonsoir|salut|merci( beaucoup)?|bien sûr|ciao|buongiorno|grazie|здравствуйте|привет|спасибо",
    r"[你您]好|谢谢|不客气|好的|こんにちは|ありがとう(ございます)?|안녕하세요|감사합니다|مرحبا|شكرا",
)
# Possessive, so that a long run of courtesies is not tried again in every other division.
_COURTESY = regex.compile(rf"\W*+(?:(?:{'|'.join(_COURTESIES)})\W*)++")
# It only announces what follows, as "Here is a summary of the article:" does.
_LEAD_IN = regex.compile(
    r"(\w+( thing)?\W+)?((based on|according to) the( \w+){1,4}, )?here('s| is| are) [^,;:]*:"
    r"|(\w+, )?(the answer( to (the|your) question)? is|to summari[sz]e|in summary):"
)
_ASKS_THE_USER = regex.compile(
    r"\W*((how|what) (else )?(can|may) i|how are you|(can|could|would) you|do you (have|need|want|mean)"
    r"|is there anything|anything else)\b[^,;:]*\?\W*"
)
# A refusal speaks of the speaker or the documents. "The police could not find him" is a claim.
_SPEAKER_OR_SOURCE = regex.compile(
    r"\b(i|answer\w*|question|texts?|context|documents?|passages?|references?|sources?(?! code)"
    r"|articles?(?! \d)|(?<!\b(ha[sd]|have|your|their|personal) ((no|not) )?)informa\w+"
    r"|ich|frage|\w*dokument\w*|\w*text\w*|je|sé|sei|puedo|posso|ik|я|знаю|могу)\b"
    r"|我(?![们們])|文[档檔中書]|信息|問題|问题|答|문서|정보|أعرف|أعلم|الإجابة|معلومات"
)
# So is "The article says that the drug is not available", although it names the article.
_ATTRIBUTION = regex.compile(
    r"(according to|based on)( \w+){1,4},|\w+ (says|states|reports|notes|mentions)\b"
)
_SHORT_REFUSAL_CHARACTERS = 16
# What follows one of these may be a claim, as in "I do not know, but it is probably Paris".
_TURN = regex.compile(
    r"\b(but|however|although|though|yet|instead|only|except|because|since|while|probably|likely|perhaps|maybe|said"
    r"|aber|jedoch|sondern|pero|mais|mas|maar|но|لكن\w*)\b|[;\uff1b:\u2014]"
    r"|,\s+(and|it|he|she|they|which|who|so)\b|但|不过|しかし|が、|지만"
)
# So may a number or a name after one of these, as in "I cannot find the dose (it is 5 mg)".
_BREAK = regex.compile(r"[,(]| [-\u2013] | and ", regex.REVERSE)
# As a whole answer, it says yes.
_ASSENT = regex.compile(r"\W*(sure( thing)?|certainly|of course|natürlich|claro|por supuesto|bien sûr)\W*")
_APOLOGY = regex.compile(
    r"\W*((i( a|')m )?sorry|(i|we) apologi[sz]e|however|unfortunately|therefore)\W+(but )?"
)
# It points at a document or numbers a step, so no document need hold its words.
_POINTER = regex.compile(
    r"\b(?:passages?|documents?|doc|sources?|references?|ref|(?<!\w )step)\.? ?#?\d\d?"
    r"(?:(?::|, ?|,? and )\d\d?)*\b(?![.,]?\d)"
    r"|\[\d\d?(?:, ?\d\d?)*\]",
    regex.IGNORECASE,
)


def claim_words(text: str, start: int, end: int) -> list[Word]:
    """Return the words of a sentence of `text`, without pointers such as `[2]` and `passage 2`."""
    pointers = [range(*found.span()) for found in _POINTER.finditer(text, start, end)]
    words = find_words(text, start, end)
    return [word for word in words if not any(word.start in pointer for pointer in pointers)]


def is_claim(sentence: str, known_stems: Container[str]) -> bool:
    """Whether the sentence says something that the documents could support.

    `known_stems` are those of the documents and the question.
    """
    text = folded(sentence)
    words = claim_words(regex.sub(r"\d+ words", "words", sentence), 0, len(sentence))
    if not any(word.form not in ("ref", "source") for word in words) or is_courtesy(sentence):
        return False
    facts = [word for word in words[1:] if word.is_number or (word.is_capitalised and word.has_content)]
    if _LEAD_IN.fullmatch(text) or _ASKS_THE_USER.fullmatch(text):
        return any(word.stem not in known_stems for word in facts)
    return not _is_only_a_refusal(sentence, facts)


def _is_only_a_refusal(sentence: str, facts: Sequence[Word]) -> bool:
    """Whether the sentence declines to answer, and adds nothing. `facts` are its names and numbers."""
    text = folded(sentence)
    apology = _APOLOGY.match(text)
    text = text[apology.end() :] if apology else text
    is_short = len(text) <= _SHORT_REFUSAL_CHARACTERS
    is_about_the_answer = is_short or _SPEAKER_OR_SOURCE.search(_ATTRIBUTION.sub("", text))
    last_break = _BREAK.search(sentence, 0, facts[-1].start) if facts else None
    adds_a_number = "," in text and any(word.is_number for word in facts)
    goes_on = _TURN.search(text) or adds_a_number or (last_break and declines(sentence[: last_break.start()]))
    return declines(text) and bool(is_about_the_answer) and not goes_on


def is_courtesy(sentence: str) -> bool:
    """Whether a sentence is only greetings, thanks or the like."""
    return _COURTESY.fullmatch(folded(sentence)) is not None


def is_bare_assent(answer: str) -> bool:
    """Whether an answer is only a word such as "Certainly", which elsewhere is a courtesy."""
    return _ASSENT.fullmatch(folded(answer)) is not None
