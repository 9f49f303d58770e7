"""What one client can learn of another, or of the machine: the cache, the Host header and paths."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from cases import CONTEXT
from serving import USER, in_process

from counterpoint import LLM
from counterpoint.methods import Branch, Contrast, Ruling, registry


@pytest.fixture(scope="module")
def served(chat_folder):
    return LLM(chat_folder, device="cpu", output_memory="10MB")


def work_of_guesses(server, llm, victim, guesser, **more):
    """The tokens fed and reused for a wrong and a right guess at a document that another client sent."""

    def work(salary, salt):
        llm_before, reused_before = llm.stats.tokens_fed, server.metric("reused_tokens_total")
        server.chat(documents=[f"salary {salary}. {CONTEXT}"], max_tokens=1, cache_salt=salt, **more)
        return llm.stats.tokens_fed - llm_before, server.metric("reused_tokens_total") - reused_before

    found = []
    # The guess stays the same, so that its own answer, and the work of citing that, do too.
    for secret in (71000, 74000):
        llm.clear_prefixes()
        work(secret, victim)
        found.append(work(74000, guesser))
    return found


@pytest.mark.parametrize("more", [{}, {"cite": True}, {"n": 2}, {"beams": 2}])
@pytest.mark.parametrize(("victim", "guesser"), [(None, None), ("a", None), (None, "a"), ("a", "b")])
def test_a_right_guess_takes_the_same_work_as_a_wrong_one(served, victim, guesser, more):
    with in_process(served) as server:
        wrong, right = work_of_guesses(server, served, victim, guesser, **more)
    assert wrong == right


@pytest.mark.parametrize(
    ("share_prefixes", "victim", "guesser", "shared"),
    [(False, "a", "a", True), (True, None, None, True), (True, "a", None, False), (True, None, "a", False)],
)
def test_who_shares_prefixes(served, share_prefixes, victim, guesser, shared):
    with in_process(served, share_prefixes=share_prefixes) as server:
        wrong, right = work_of_guesses(server, served, victim, guesser)
    assert (right[0] < wrong[0] - len(CONTEXT) // 2) == shared


def test_a_request_with_no_salt_leaves_nothing_in_the_cache(served):
    served.clear_prefixes()
    with in_process(served) as server:
        server.chat(documents=[CONTEXT])
        server.post("/v1/completions", prompt=[CONTEXT, CONTEXT], max_tokens=2)
        assert server.metric("prefix_cache_bytes") == 0


PATHS = ["/", "/page.js", "/health", "/metrics", "/openapi.json", "/v1/models", "/v1/models/tiny", "/other"]


@pytest.mark.parametrize("keys", [[], ["sesame"]])
@pytest.mark.parametrize(
    "host",
    ["site.example", "site.example:8000", "localhost.example", "127.0.0.1.example", "127.0.0.1:1.example"],
)
def test_a_foreign_host_is_refused_on_every_route(served, host, keys):
    with in_process(served, api_keys=keys) as server:
        responses = [server.http.get(path, headers={"Host": host}) for path in PATHS]
        responses.append(server.http.post("/v1/completions", json={"prompt": "a"}, headers={"Host": host}))
    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in responses} == {
        (403, "host_not_allowed")
    }


def test_local_names_a_named_proxy_and_a_proxy_with_the_key_are_answered(served):
    with in_process(served, api_keys=["sesame"], hosts=["Proxy.example"]) as server:
        for host in (
            "localhost",
            "LOCALHOST:8000",
            "127.0.0.1:9",
            "[::1]:8000",
            "[::1]",
            "proxy.example:443",
        ):
            assert server.http.get("/health", headers={"Host": host}).status_code == 200
        headers = {"Host": "site.example", "Authorization": "Bearer sesame"}
        assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize("names", [[], ["tiny"]])
@pytest.mark.parametrize(
    ("spec", "shown"),
    [
        ("lgcd:adapter={adapter}", "lgcd:adapter=adapter"),
        ("cd:amateur={amateur}", "cd:amateur=am"),
        ("adacad + lgcd:base={base},rank=4", "adacad + lgcd:base=base,rank=4"),
    ],
)
def test_no_path_is_shown(kit, chat_folder, names, spec, shown):
    llm, name = LLM(chat_folder, device="cpu"), [*names, Path(chat_folder).name][0]
    with in_process(llm, chat_folder, names=names, method=kit.spec(spec)) as server:
        texts = [server.http.get(path).text for path in PATHS]
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"][:2]] == [
            name,
            f"{name}@{shown}",
        ]
        for model in (name, f"{name}@{shown}", str(chat_folder)):
            reply = server.chat(model=model, documents=[CONTEXT], trace=True, trace_top=1)
            assert (reply["model"], reply["counterpoint"]["method"].startswith(shown)) == (name, True)
            texts.append(json.dumps(reply))
        too_long = server.post(messages=USER, documents=["x" * 3000])
        assert too_long.json()["error"]["code"] == "context_length_exceeded"
        texts += [too_long.text, server.post(messages=USER, model="other").text]
        for method in ("cd:amateur=x", "lgcd:adapter=x", "lgcd:base=base,rank=5", "dola:layers=999"):
            refused = server.post(messages=USER, method=method)
            assert refused.status_code == 400
            texts.append(refused.text)
    assert str(Path(chat_folder).parent) not in "".join(texts)


def test_only_options_that_name_weights_become_paths(kit, served, monkeypatch):
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Helped(Contrast):
        name = "helped"
        helper: str = "small"
        label: str = ""

        def branches(self):
            return Branch(), Branch("helper", model=self.helper)

        def rule(self, step):
            seen.append((self.helper, self.label))
            return Ruling(step.logprobs[1])

    monkeypatch.setitem(registry._registered, "helped", Helped)
    with in_process(served, amateurs={"small": kit.amateur_folder}) as server:
        assert server.chat(method="helped:label=small")["counterpoint"]["method"] == "helped:label=small"
        assert (
            "loads none on request" in server.post(messages=USER, method=f"helped:helper={kit.folder}").text
        )
    assert set(seen) == {(str(Path(kit.amateur_folder).resolve()), "small")}


def test_an_adapter_that_the_operator_left_unverified_runs(kit):
    other_model = LLM(kit.base_folder, device="cpu")
    with in_process(other_model, adapters={"recall": f"{kit.adapter_folder},verify=false"}) as server:
        reply = server.post("/v1/completions", prompt="a", max_tokens=1, method="lgcd:adapter=recall").json()
    assert reply["counterpoint"]["method"].startswith("lgcd:adapter=recall")
