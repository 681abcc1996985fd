"""The server that one would write by hand: FastAPI over gensim's `most_similar`.

python -m benchmarks.peers.fastapi_gensim VECTORS.txt
"""

import socket
import sys

import uvicorn
from fastapi import FastAPI
from gensim.models import KeyedVectors
from pydantic import BaseModel

vectors = KeyedVectors.load_word2vec_format(sys.argv[1])
app = FastAPI()


class Query(BaseModel):
    history: list[str]
    k: int = 10


@app.post("/recommend")
def recommend(query: Query) -> dict[str, list[dict[str, str | float]]]:
    known_items = [item for item in query.history if item in vectors]
    neighbours = vectors.most_similar(known_items, topn=query.k)
    return {"items": [{"item": item, "score": score} for item, score in neighbours]}


@app.post("/async")
async def recommend_async(query: Query) -> dict[str, list[dict[str, str | float]]]:
    return recommend(query)


listener = socket.create_server(("127.0.0.1", 0))
print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
