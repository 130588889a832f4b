"""`gpt2kit serve`: takes the port, loads the model and runs the server."""

import os
import signal
from typing import Annotated

from typer import Option

from gpt2kit.cli import options


@options.expand_groups
def serve(
    model: options.Model = "124M",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key in GPT2KIT_API_KEY.")
    ] = "127.0.0.1",
    allowed_host: Annotated[
        list[str] | None,
        Option(
            help="Another name that clients call this server. With a key, any name works. May be repeated."
        ),
    ] = None,
    allowed_origin: Annotated[
        list[str] | None,
        Option(help="A site whose pages may call the API, such as http://localhost:3000. May be repeated."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name in the API. Default: its size or folder.")
    ] = None,
    max_tokens: Annotated[int, Option(help="The highest max_tokens that a request may ask for.")] = 4096,
    max_queue: Annotated[int, Option(help="The most completions that may be running or waiting.")] = 512,
    *,
    running: options.EngineOptions,
    reading: options.LoadOptions,
) -> None:
    """Serve a model through OpenAI's completions, chat and embeddings APIs, with a playground.

    \b
    gpt2kit serve
    gpt2kit serve -m my-model --port 8080 --precision int8
    gpt2kit serve --allowed-origin http://localhost:3000
    GPT2KIT_API_KEY=... gpt2kit serve --host 0.0.0.0
    """
    from gpt2kit.backends import create_backend
    from gpt2kit.checkpoints import open_checkpoint
    from gpt2kit.classifier import Classifier
    from gpt2kit.engine.scheduler import Engine
    from gpt2kit.language_model import LanguageModel
    from gpt2kit.server import Access, HttpServer, Limits, create_app
    from gpt2kit.server.access import KEY_VARIABLE
    from gpt2kit.server.http_server import affordable_connections, listen, url_of
    from gpt2kit.system.terminal import print_to_stderr

    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    access = Access(key, [*filter(None, [host]), *(allowed_host or ())], allowed_origin or ())
    limits = Limits(
        max_tokens=max_tokens,
        max_generated_ids=max(Limits.max_generated_ids, 4 * max_tokens),
        max_queue=max_queue,
        max_connections=affordable_connections(max(Limits.max_connections, max_queue * 3 // 2)),
    )
    with listen(host, port, has_key=bool(key)) as listener:
        checkpoint = open_checkpoint(model, **reading)
        kind = Classifier if checkpoint.config.n_labels else LanguageModel
        loaded = kind(checkpoint, Engine(create_backend(checkpoint, **running), kind is LanguageModel))
        server = HttpServer(create_app(loaded, name, access, limits))
        server.take_over_process()
        url = url_of(listener)
        print_to_stderr(f"Serving {model}. Playground: {url}  API: {url}/v1  (Ctrl-C stops it)")
        server.run([listener])
    if signal.SIGINT in server.signals:
        raise KeyboardInterrupt
