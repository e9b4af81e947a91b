"""The embedding server's model behind LitServe or mosec, with batching and one worker, on loopback.

python -m benchmarks.server_peers {litserve,mosec} FOLDER DEVICE PORT

They get the example's tuning: its way of making JSON, and for LitServe's HTTP process, which is in
Python, its settings for the garbage collector.
"""

import gc
import os
import sys
from importlib.util import find_spec

import pydantic_core

from examples import embedding_server as example

#: About as many sentences as one of the example's batches holds.
BATCH = 128


def load():
    embed = example.load(sys.argv[3], sys.argv[2], example.options.max_tokens)
    return lambda questions: [
        pydantic_core.to_json({"embedding": memoryview(vector).cast("f").tolist()})
        for vector, _ in embed([question["text"] for question in questions])
    ]


# Their workers find these classes by name, so they cannot be inside functions.
if find_spec("litserve"):
    import litserve

    class LitServeModel(litserve.LitAPI):
        def setup(self, device):
            self.embed = load()

        def predict(self, questions):
            return self.embed(questions)

        def encode_response(self, body):
            return litserve.Response(body, media_type="application/json")


if find_spec("mosec"):
    import mosec

    class MosecModel(mosec.Worker):
        def __init__(self):
            super().__init__()
            self.embed = load()

        def forward(self, questions):
            return self.embed(questions)

        def serialize(self, body):
            return body


def run_litserve(port):
    model = LitServeModel(max_batch_size=BATCH, batch_timeout=0.01, api_path="/embed")
    # `load` chooses the device, so LitServe need not look for one.
    server = litserve.LitServer(model, accelerator="cpu", fast_queue=True)
    gc.freeze()
    gc.set_threshold(50_000)
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)


def run_mosec(port):
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=port, MOSEC_LOG_LEVEL="error")
    server = mosec.Server()
    server.append_worker(MosecModel, max_batch_size=BATCH, max_wait_time=2, route="/embed")
    server.run()


if __name__ == "__main__":
    {"litserve": run_litserve, "mosec": run_mosec}[sys.argv[1]](sys.argv[4])
