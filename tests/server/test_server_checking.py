import json

import pytest
from mill import DOCUMENTS, MIXED, QUESTION, TRUE, labelled_answers
from serving import in_process, say

from counterpoint import Document, InputError

OSLO = [{"role": "user", "content": "Who is the mayor of Oslo?"}]


def test_check_gives_the_librarys_result(server, library):
    documents = [{"title": "The old mill", "text": DOCUMENTS[0].partition("\n")[2]}, DOCUMENTS[1]]
    before = server.metric("requests_total", method="check")
    found = server.post("/v1/check", answer=MIXED, documents=documents, question=QUESTION).json()
    titled = [Document(DOCUMENTS[0], "The old mill"), DOCUMENTS[1]]
    wanted = json.loads(json.dumps(library.check(MIXED, context=titled, question=QUESTION).to_dict()))
    assert found["supported"] is False
    for sentence, expected in zip(found["sentences"], wanted["sentences"], strict=True):
        assert sentence == expected | {"support": pytest.approx(expected["support"], abs=1e-4)}
    assert server.metric("requests_total", method="check") == before + 1
    assert server.post("/v1/check", answer=TRUE, documents=[], messages=OSLO).json()["support"] == 0


@pytest.mark.parametrize("path", ["/v1/check", "/v1/chat/completions"])
@pytest.mark.parametrize("field", ["probe", "verifier"])
def test_a_client_cannot_name_a_folder_or_a_model(server, path, field):
    body = {"answer": TRUE} if path == "/v1/check" else {"messages": OSLO, "check": True}
    response = server.post(path, **body, documents=DOCUMENTS, **{field: "./somewhere"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    "body", [{"answer": TRUE}, {"documents": []}, {"answer": "a" * 100_001, "documents": ["a"]}]
)
def test_a_bad_check_is_a_400(server, body):
    assert server.post("/v1/check", **body).status_code == 400


def test_a_chat_request_is_checked_whole_or_streamed(server, library):
    fields = {"documents": DOCUMENTS, "method": say(library.tokenizer, MIXED), "check": True}
    check = server.chat(**fields, max_tokens=99)["counterpoint"]["check"]
    assert [sentence["supported"] for sentence in check["sentences"]] == [True, True, False]
    messages = [{"role": "user", "content": QUESTION}]
    *early, last = server.client.chat.completions.create(
        model="tiny", messages=messages, stream=True, extra_body=fields
    )
    assert not any("check" in chunk.counterpoint for chunk in early)
    assert last.counterpoint["check"]["supported"] is False


@pytest.mark.parametrize(("abstain", "abstained"), [(True, True), (0.001, False), (1, True)])
def test_a_chat_request_may_decline(server, abstain, abstained):
    reply = server.chat(messages=OSLO, documents=DOCUMENTS, abstain=abstain, logprobs=True)
    assert (reply["counterpoint"]["abstained"], reply["counterpoint"]["answerable"] < 0.5) == (
        abstained,
        True,
    )
    assert reply["choices"][0]["message"]["content"].startswith("The documents do not") == abstained


def test_the_operators_probe_is_used_and_checks_share_no_cache(library, tmp_path):
    with (
        pytest.raises(InputError, match=r"holds no probe\.json"),
        in_process(library, checking={"probe": tmp_path}),
    ):
        pass
    library.fit_probe(labelled_answers(), tmp_path)
    text = "Room 77 holds zinc zzz."
    with in_process(library, checking={"probe": tmp_path}) as server:
        reused = []
        for _ in range(3):
            assert not server.post("/v1/check", answer=text, documents=[text * 9]).json()["supported"]
            reused.append(library.stats.tokens_reused)
        assert reused[2] - reused[0] < len(text)
        assert "check" not in server.chat(documents=[text])["counterpoint"]
