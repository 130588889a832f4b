import os
import socket
import sys
from typing import Annotated

from typer import Option

from gpt2kit.cli import options as o


def serve(
    model: o.Model = "124M",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key in GPT2KIT_API_KEY.")
    ] = "127.0.0.1",
    allowed_host: Annotated[
        list[str] | None, Option(help="Another name that clients call this server. May be repeated.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name in the API. Default: its size or folder.")
    ] = None,
    max_tokens: Annotated[int, Option(help="The highest max_tokens that a request may ask for.")] = 4096,
    max_queue: Annotated[int, Option(help="The most completions that may be running or waiting.")] = 512,
    precision: o.Precision = "float32",
    device: o.Device = "auto",
    engine: o.EngineName = "auto",
    threads: o.Threads = None,
    n_heads: o.NHeads = None,
    tokenizer: o.TokenizerSource = None,
) -> None:
    """Serve a model through OpenAI's completions API, with a playground.

    \b
    gpt2kit serve
    gpt2kit serve -m my-model --port 8080 --precision int8
    GPT2KIT_API_KEY=... gpt2kit serve --host 0.0.0.0 --allowed-host gpt2.example.org
    """
    from gpt2kit.checkpoints import open_checkpoint
    from gpt2kit.classifier import Classifier
    from gpt2kit.engines import create_engine
    from gpt2kit.language_model import LanguageModel
    from gpt2kit.server import Access, Limits, create_app, listening
    from gpt2kit.server.access import KEY_VARIABLE

    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    own_names = [host, socket.gethostname()] if key else [host]
    access = Access(key, [*filter(None, own_names), *(allowed_host or ())])
    limits = Limits(max_tokens=max_tokens, max_queue=max_queue)
    with listening.listen(host, port, access) as listener:
        checkpoint = open_checkpoint(model, n_heads=n_heads, tokenizer=tokenizer)
        kind = Classifier if checkpoint.config.n_labels else LanguageModel
        loaded = kind(checkpoint, create_engine(checkpoint, precision, device, engine, threads))
        server = listening.main_thread_server(create_app(loaded, name, access, limits))
        url = listening.url_of(listener)
        greeting = f"Serving {model}. Playground: {url}  API: {url}/v1  (Ctrl-C stops it)"
        print(greeting, file=sys.stderr, flush=True)
        server.run([listener])
