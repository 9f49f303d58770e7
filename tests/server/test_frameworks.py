"""Each framework's stock RAG chain, pointed at the server."""

import json

import httpx
import pytest
from cases import CONTEXT, QUESTION
from ferry import A, B, Q, found

from counterpoint.prompts.layouts import STOCK_LAYOUTS

pytestmark = pytest.mark.slow


@pytest.fixture
def wire(server, library):
    """A client for a framework, and a check of what went through it."""
    sent = []
    client = httpx.Client(event_hooks={"request": [lambda request: sent.append(json.loads(request.content))]})
    labels = {"method": "auto", "outcome": "finished"}
    before = {
        layout.name: server.metric("requests_total", context=layout.name, **labels)
        for layout in STOCK_LAYOUTS
    }

    def write(method, **request):
        return library.generate(**request, method=method, max_tokens=40).text.strip()

    def check(answer, source):
        (body,) = sent
        assert server.metric("requests_total", context=source, **labels) == before[source] + 1
        if "messages" in body:
            prompt = library.tokenizer.apply_chat_template(
                body["messages"], tokenize=False, add_generation_prompt=True
            ).removeprefix("<s>")
            request = {"messages": body["messages"]}
        else:
            (prompt,) = [body["prompt"]] if isinstance(body["prompt"], str) else body["prompt"]
            request = {"prompt": prompt, "contrast_prompt": prompt.replace(CONTEXT, "N/A")}
        plain = write("plain", **request)
        assert answer.strip() == write("auto", **request) != plain

        # AdaCAD depends on its two prompts alone, so it shows that just the context was taken out.
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        response = server.http.post(route, json=body | {"method": "adacad", "stream": False})
        (choice,) = response.json()["choices"]
        replayed = choice["message"]["content"] if "messages" in body else choice["text"]
        wanted = write("adacad", prompt=prompt, contrast_prompt=prompt.replace(CONTEXT, ""))
        assert replayed.strip() == wanted != plain

    with client:
        yield {"api_key": "none", "max_tokens": 40, "temperature": 0, "http_client": client}, check


@pytest.mark.parametrize("chain", ["retrieval-qa-chat", "retrieval-qa-text", "stuff-documents"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_langchain(server, wire, chain):
    from langchain_classic.chains import RetrievalQA, create_retrieval_chain
    from langchain_classic.chains.combine_documents import create_stuff_documents_chain
    from langchain_core.embeddings import DeterministicFakeEmbedding
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAI

    settings, check = wire
    retriever = InMemoryVectorStore.from_texts([CONTEXT], DeterministicFakeEmbedding(size=4)).as_retriever()
    kind = OpenAI if chain == "retrieval-qa-text" else ChatOpenAI
    llm = kind(base_url=f"{server.url}/v1", model="tiny", **settings)
    if chain == "stuff-documents":
        turns = [("system", "Answer from this:\n<context>{context}</context>"), ("human", "{input}")]
        stuffing = create_stuff_documents_chain(llm, ChatPromptTemplate(turns))
        parts = create_retrieval_chain(retriever, stuffing).stream({"input": QUESTION})
        check("".join(part.get("answer", "") for part in parts), "context-tags")
    else:
        check(RetrievalQA.from_chain_type(llm, retriever=retriever).invoke(QUESTION)["result"], "langchain")


@pytest.mark.parametrize(
    "engine", ["query-text", "query-chat", "query-openai", "context", "condense_plus_context"]
)
def test_llamaindex(server, wire, engine, monkeypatch):
    from llama_index.core import Document, MockEmbedding, Settings, VectorStoreIndex
    from llama_index.llms.openai import OpenAI
    from llama_index.llms.openai_like import OpenAILike

    settings, check = wire
    monkeypatch.setattr("llama_index.core.global_tokenizer", str.split)
    settings |= {"api_base": f"{server.url}/v1"}
    if engine == "query-openai":
        llm = OpenAI(model="gpt-3.5-turbo", **settings)
    else:
        llm = OpenAILike(model="tiny", is_chat_model=engine != "query-text", **settings)
    monkeypatch.setattr(Settings, "_llm", llm)
    index = VectorStoreIndex.from_documents([Document(text=CONTEXT)], embed_model=MockEmbedding(embed_dim=4))
    if engine.startswith("query"):
        answer = index.as_query_engine().query(QUESTION)
    else:
        answer = index.as_chat_engine(chat_mode=engine).chat(QUESTION)
    check(str(answer), "llamaindex")


def test_the_frameworks_own_prompts_are_read():
    from langchain_classic.chains.qa_with_sources.stuff_prompt import PROMPT as WITH_SOURCES
    from langchain_classic.chains.question_answering import map_reduce_prompt, refine_prompts
    from llama_index.core.prompts import default_prompts
    from llama_index.core.query_engine.citation_query_engine import CITATION_QA_TEMPLATE

    numbered = f"Source 1:\n{A}\n\n\nSource 2:\n{B}\n"
    assert found(CITATION_QA_TEMPLATE.format(context_str=numbered, query_str=Q))[0] == [A, B]
    listed = f"Content: {A}\nSource: 1\n\nContent: {B}\nSource: 2"
    assert found(WITH_SOURCES.format(summaries=listed, question=Q))[0] == [
        f"{A}\nSource: 1",
        f"{B}\nSource: 2",
    ]
    for prompt in (
        default_prompts.DEFAULT_TEXT_QA_PROMPT.format(context_str=A, query_str=Q),
        default_prompts.DEFAULT_TREE_SUMMARIZE_PROMPT.format(context_str=A, query_str=Q),
        default_prompts.DEFAULT_REFINE_PROMPT.format(context_msg=A, query_str=Q, existing_answer="No."),
        refine_prompts.DEFAULT_TEXT_QA_PROMPT.format(context_str=A, question=Q),
        refine_prompts.DEFAULT_REFINE_PROMPT.format(context_str=A, question=Q, existing_answer="No."),
        map_reduce_prompt.QUESTION_PROMPT.format(context=A, question=Q),
    ):
        documents, bare = found(prompt)
        assert (documents, Q in bare) == ([A], True)
