"""What a team would write without layerknn: FastAPI, and one thread that batches the model.

python -m benchmarks.serving.bare MODEL [grouped]

With "grouped" it runs texts in groups of like length, as layerknn does.
"""

import asyncio
import gc
import queue
import socket
import sys
import threading

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from layerknn.models.networks import padding

BATCH_SIZE = 64


class Question(BaseModel):
    id: str
    text: str


class Questions(BaseModel):
    inputs: list[Question]


def main(name: str, grouped: str = "") -> None:
    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer, app, waiting = AutoTokenizer.from_pretrained(name), FastAPI(), queue.SimpleQueue()
    least = padding.TOKENS_PER_PASS * torch.get_num_threads() if grouped else np.inf

    def hand_out(batch: list, labels: list[int]) -> None:
        for (_, future), label in zip(batch, labels, strict=True):
            future.set_result(model.config.id2label[label])

    @torch.inference_mode()
    def work() -> None:
        while batch := [waiting.get()]:
            while len(batch) < BATCH_SIZE and not waiting.empty():
                batch.append(waiting.get())
            texts, labels = [text for text, _ in batch], np.empty(len(batch), int)
            tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            lengths = tokens["attention_mask"].sum(dim=1).numpy()
            for rows in padding.by_length(lengths, least):
                own = {name: x[rows, : lengths[rows].max()] for name, x in tokens.items()}
                labels[rows] = model(**own).logits.argmax(dim=1).numpy()
            batch[0][1].get_loop().call_soon_threadsafe(hand_out, batch, labels.tolist())

    @app.post("/v1/assess")
    async def assess(questions: Questions) -> dict:
        futures = {x.id: asyncio.get_running_loop().create_future() for x in questions.inputs}
        for question in questions.inputs:
            waiting.put((question.text, futures[question.id]))
        return {"results": [{"id": x, "answer": await future} for x, future in futures.items()]}

    threading.Thread(target=work, daemon=True).start()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    gc.freeze()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
