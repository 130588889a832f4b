"""Real servers on loopback, each in a thread of this process."""

import dataclasses
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import pytest
from support import save_tiny_model

import gpt2kit
from gpt2kit.server import Access, create_app, listening

TEMPLATE = {"prompt": "Q: {instruction}\nA:", "prompt_with_input": "Q: {instruction}\n({input})\nA:"}


def pytest_collection_modifyitems(items):
    # OpenAI has retired its own completion models, so its client marks the method as deprecated.
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


class Served:
    def __init__(self, listener):
        self.address, self.url = listener.getsockname(), listening.url_of(listener)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    def post(self, **body):
        return self.http.post("/v1/completions", json=body)

    def choice(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        return choice

    def client(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def send_raw(self, body, length=None):
        """An open connection that has sent a request, or the start of one."""
        connection = socket.create_connection(self.address, timeout=60)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
        return connection

    def wait_for_queue(self, length):
        deadline = time.monotonic() + 60
        while self.http.get("/health").json()["queue"] != length:
            assert time.monotonic() < deadline, f"the queue never came to {length}"
            time.sleep(0.002)


@contextmanager
def _serving(model, **settings):
    with listening.listen("127.0.0.1", 0, Access()) as listener:
        server, served = listening.http_server(create_app(model, **settings)), Served(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            served.http.get("/health")
            yield served
        finally:
            served.http.close()
            server.should_exit = True
            thread.join(60)


@pytest.fixture(scope="session")
def lm(tiny_folder):
    return gpt2kit.load(tiny_folder, engine="numba", threads=1)


@pytest.fixture(scope="session")
def instruction_model(lm):
    return gpt2kit.LanguageModel(dataclasses.replace(lm.checkpoint, template=TEMPLATE), lm.engine)


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    from transformers import GPT2ForSequenceClassification

    folder = save_tiny_model(tmp_path_factory.mktemp("classifier"))
    labels = {0: "ham", 1: "<b>spam</b>", 2: "eggs"}
    GPT2ForSequenceClassification.from_pretrained(folder, id2label=labels).save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def served(lm):
    """The tiny model, named "tiny", with the default settings."""
    with _serving(lm, name="tiny") as server:
        yield server


@pytest.fixture
def serve():
    """Starts a server for one test; the arguments are `create_app`'s."""
    with ExitStack() as stack:
        yield lambda model, **settings: stack.enter_context(_serving(model, **settings))
