"""Tells whether a model declined to answer, from the phrases that models use for it."""

import unicodedata

import regex

from counterpoint.words import folded

_SAYING = "mention|specif|stat|sa[yi]|provid|giv|contain|includ|indicat|address|discuss|offer|tell|answer"
_SOURCE = "text|context|document|passage|reference|source|article|information|excerpt|paragraph"
_PHRASES = {
    "en": (
        r"^\W*(unknown|n/a|not applicable|none of the above|not sure|no idea|unclear|not found)\W*$",
        r"\b(unanswerable|no[ _]answer)\b",
        r"\b(i|we) (really )?(do not (know|have|see)|(have|am) (no|not sure|not aware|not certain))\b",
        r"\b(can ?not|could not|unable to|not able to|(not possible|impossible|no way) to) (be )?(\w+ly )?"
        r"(answer|determin|find|found|tell|say|know|provid|confirm|infer|identif|help)",
        r"\b(no|not any|(not|not have) (enough|sufficient)|insufficient) (\w+ )?"
        r"(information|mention|context|details?|indication)\b",
        rf"\b({_SOURCE})s?( \w+){{0,3}} (does|do|did) not (\w+ly )?({_SAYING}|have)",
        r"\b(it|they) (does|do) not (say|mention|specify)\b",
        r"\bnot (\w+ly )?(mentioned|specified|stated|known)\b",
        r"(^\W*|\b(is|are) )not (\w+ly )?(provided|given|available|included|found|in)"
        rf"(\W*$|( \w+){{1,3}} ({_SOURCE}))",
        r"\b(answer|it) is (unknown|unclear)\b",
    ),
    "de": (
        r"\bweiss (ich |es |das )*nicht|keine (\w+ )?(information|angabe|antwort|ahnung)",
        r"nicht (\w+ )?(beantwort|erwähnt|angegeben|genannt|bekannt)|^\W*unbekannt\W*$",
    ),
    "es": (
        r"\bno (lo )?sé\b|\bno (se )?(puedo|puede) (responder|determinar)|\bno (se )?(menciona|especifica)",
        r"\bno (hay|tengo|contiene|proporciona) (suficiente )?información",
    ),
    "fr": (
        r"\bne (le )?sais pas|(peux pas|impossible de) (répondre|déterminer)|aucune information",
        r"pas (assez )?d'information|pas (mentionné|précisé|indiqué)|ne (mentionne|précise) pas",
    ),
    "it": (r"\bnon (lo )?so\b|non (posso|è possibile) rispondere|non (è |viene )?(menzion|specific)a",),
    "nl": (r"\bweet (ik |het )*niet|geen (informatie|antwoord)|niet (vermeld|genoemd|beantwoord)",),
    "pt": (
        r"\bnão sei\b|não (posso|é possível) (responder|determinar)|não (é )?(menciona|especifica)",
        r"não (há|tenho|contém) informaç",
    ),
    "ru": (r"не знаю|не могу ответить|(нет|недостаточно) (информации|данных)|не (указан|упомина)",),
    "ar": (r"لا أعرف|لا أعلم|لا (يمكن|يمكنني|أستطيع) الإجابة|لا (توجد|تتوفر) معلومات",),
    "zh": (r"不知道|不清楚|[无無]法(回答|确定|確定)|(没有|沒有|未)(提[到及供]|相[关關]信息)",),
    "ja": (r"[わ分]かりません|答えられません|答えできません|不明です|記載(されていません|がありません)",),
    "ko": (r"모르겠|모릅니다|알 수 없|답변?할 수 없|정보가 없|언급되(어 있)?지 않",),
}
_DECLINING = regex.compile("|".join(phrase for phrases in _PHRASES.values() for phrase in phrases))


def declines(answer: str) -> bool:
    """Whether the answer is empty, as SQuAD 2.0 has it, or says that it cannot be given."""
    text = folded(unicodedata.normalize("NFKC", answer))
    text = text.replace("can't", "cannot").replace("n't", " not").replace("i'm", "i am")
    return not text or bool(_DECLINING.search(text))
