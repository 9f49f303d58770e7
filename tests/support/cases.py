"""Requests that the tests share, and each method's spec beside its reference."""

from dataclasses import dataclass

import reference as ref

from counterpoint.methods import Method, Ruling

CONTEXT = "The river Orl runs north past the old mill."
QUESTION = "Where does it run?"
BARE = f"Answer the following question: \nQuestion: {QUESTION}\nAnswer:"


def qa_prompt(context=CONTEXT):
    references = "Using only the references listed above, answer the following question: "
    return f"{context} \n{references}\nQuestion: {QUESTION}\nAnswer:"


def references(kit, *, sampling=False):
    """{spec: rule}, for QUESTION about CONTEXT. With `sampling`, contrasts have their default mask."""
    encode = kit.tokenizer.encode
    prompt = encode(qa_prompt())
    main, bare = ref.view(kit.model, prompt), ref.view(kit.model, encode(BARE))
    amateur, back, base = (ref.view(model, prompt) for model in (kit.amateur, kit.adapted_back, kit.base))
    irrelevant = ref.view(kit.model, encode(qa_prompt("Cats, mostly.")))
    blank = encode(qa_prompt("N/A"))

    def text_of(token):
        return kit.tokenizer.decode([token])

    ours, theirs = ({text_of(token).strip().lower() for token in ids} for ids in (prompt, blank))
    words = {word for word in ours - theirs if any(letter.isalnum() for letter in word)}
    auto = main, ref.view(kit.model, blank), words, text_of

    def masking(rule):
        return ref.within_plausible(rule, main, 0.1) if sampling else rule

    return {
        "plain": ref.plain(main),
        "cad": masking(ref.cad(main, bare)),
        "cad:alpha=2.5,plausibility=0.2": ref.cad(main, bare, 2.5, 0.2),
        "adacad": masking(ref.adacad(main, bare)),
        "adacad:floor=0.3": masking(ref.adacad(main, bare, 0.3)),
        "confcd": masking(ref.confcd(main, bare)),
        'confcd:irrelevant="Cats, mostly."': masking(ref.confcd(main, bare, irrelevant)),
        "coiecd": masking(ref.coiecd(main, bare)),
        "coiecd:ratio=0.5,alpha=0.5": masking(ref.coiecd(main, bare, 0.5, 0.5)),
        "arr": masking(ref.arr(main, bare)),
        "auto": masking(ref.auto(*auto)),
        "auto:alpha=1,copy=0.5,relevance=2,doubt=0.05": masking(ref.auto(*auto, 1, 0.5, 2, 0.05)),
        "cd:amateur={amateur}": ref.cd(main, ref.view(kit.amateur, prompt[-1:]), temperature=0.5),
        "cd:amateur={amateur},amateur_temperature=1,amateur_window=all,plausibility=0.3": ref.cd(
            main, amateur, 0.3
        ),
        "cd:amateur={amateur},beta=0.5": ref.cd(main, amateur, beta=0.5),
        "proxy:expert={base},anti={amateur},alpha=0.7": masking(ref.proxy(main, base, amateur, 0.7)),
        "lgcd:adapter={adapter}": ref.lgcd(main, back),
        "lgcd:adapter={adapter},threshold=0.25,alpha=0.5,beta=2,candidates=5": ref.lgcd(
            main, back, 0.25, 0.5, 2, 5
        ),
        "lgcd:adapter={adapter},threshold=0.25,plausibility=0.3": ref.lgcd(
            main, back, 0.25, plausibility=0.3
        ),
        "lgcd:adapter={adapter},threshold=adaptive": ref.lgcd(main, back, "adaptive"),
        "lgcd:adapter={adapter},cache=shared": ref.lgcd(
            main, ref.borrowing_view(kit.model, kit.adapted_back, prompt)
        ),
        "lgcd:base={base},rank=8": ref.lgcd(main, back),
        "lgcd:base={base},rank=full": ref.lgcd(main, base),
        "lgcd:base={base},rank=full,threshold=0.25,mix=0.7,candidates=3": ref.lgcd(
            main, base, 0.25, mix=0.7, candidates=3
        ),
        "lgcd:base=self": ref.lgcd(main, main),
        "adacad + lgcd:adapter={adapter},threshold=0.4": ref.combined(
            masking(ref.adacad(main, bare)), back, threshold=0.4
        ),
        'dola:layers="0,1"': ref.dola(kit.model, prompt, [0, 1]),
        "contrastive-search": ref.contrastive_search(kit.model, prompt),
        "contrastive-search:candidates=7,alpha=0.3": ref.contrastive_search(kit.model, prompt, 7, 0.3),
    }


class _NoKit:
    model = amateur = adapted_back = base = None

    class tokenizer:
        encode = list
        decode = "".join


SPECS = list(references(_NoKit))
SCORING_SPECS = [spec for spec in SPECS if not spec.startswith("contrastive-search")]


@dataclass(frozen=True)
class Recite(Method):
    """Writes the given tokens and then the last one for ever, whatever the model thinks."""

    name = "recite"
    tokens: tuple[int, ...] = ()

    def initial_state(self, prompt_logprobs):
        return 0

    def rule(self, step):
        scores = step.logprobs[0] * 0 - 100
        for row, position in enumerate(step.states):
            scores[row, self.tokens[min(position, len(self.tokens) - 1)]] = 0
        return Ruling(scores, states=[position + 1 for position in step.states])


def recite(tokenizer, text):
    return Recite((*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id))
