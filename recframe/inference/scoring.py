"""A model's scores as item factors, biases and queries, for a vector database."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recframe.core.batch import Batch
from recframe.core.contracts import Model
from recframe.core.scores import Scores
from recframe.core.terms import EmbeddingModel
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.inference.export import VectorTable
from recframe.inference.recommender import Recommender
from recframe.ranking import CandidateFilter


@torch.no_grad()
def build_scoring_table(recommender: Recommender) -> VectorTable:
    """Return every item's factors and bias, and its row of the query table if there is one."""
    model, catalogue = recommender.saved.model, recommender.catalogue
    batch, scores = _score_sample(recommender)
    bias = torch.zeros(len(catalogue)) if scores.bias is None else scores.bias
    arrays = {
        "factors": _to_numpy(torch.cat([items for _, items in scores.products], 1)),
        "bias": _to_numpy(bias),
    }
    if pooling := model.get_query_pooling() if isinstance(model, EmbeddingModel) else None:
        segment_width = arrays["factors"].shape[1] - pooling.table.shape[1]
        arrays["query"] = np.pad(_to_numpy(pooling.table), ((0, 0), (0, segment_width)))
        if segment_width:
            recommender.notify(
                "The query table gives the scores of a user without attributes: it has zeros for "
                f"the last {segment_width} factors, which are the segment term's. For that term, "
                "export each known user's query with --queries."
            )
        for name in ("recency", "age_limit", "norm"):  # as columns, so that SQL can read them
            if (value := getattr(pooling, name)) is not None:
                arrays[name] = np.full(len(catalogue), value, np.float32)
    else:
        recommender.notify(
            f"The query of {model.name} is not a weighted sum of item vectors, so there is no "
            "query table. Export each known user's query with --queries."
        )
    if terms := _list_omitted_terms(model, batch):
        recommender.notify(
            f"These terms of the score cannot be exported: {', '.join(terms)}. They are not inner "
            "products, so a vector database's lists will differ from recframe's."
        )
    if model.scores_new_users:
        recommender.notify(
            "The scores for users without a history are not exported. Get each segment's list "
            "with `recframe recommend RUN --attributes COLUMN=VALUE`."
        )
    return VectorTable.from_catalogue(catalogue, arrays)


@torch.no_grad()
def build_query_table(
    recommender: Recommender, user_ids: Sequence[str], histories: Histories
) -> VectorTable:
    """Return the query of each user that the model can score."""
    ranker, dim = recommender.ranker, _join_queries(_score_sample(recommender)[1]).shape[1]
    (scorable_rows,) = ranker.find_scorable(histories).nonzero()
    if omitted_count := len(histories) - len(scorable_rows):
        recommender.notify(f"Left out {omitted_count:,} users whom the model cannot score.")
    queries = np.empty((len(scorable_rows), dim), np.float32)
    for rows, _, scores in ranker.iterate_batches(histories.take(scorable_rows), CandidateFilter()):
        queries[rows] = _join_queries(scores)
    ids = [user_ids[row] for row in scorable_rows.tolist()]
    return VectorTable("user", ids, None, {"query": queries})


def _score_sample(recommender: Recommender) -> tuple[Batch, Scores]:
    """Score one history, which shows the structure of all the model's scores."""
    saved = recommender.saved
    histories = recommender.build_item_histories(saved.counts.argmax(keepdims=True)[None])
    histories = replace(histories, users=np.zeros(1, np.int32))
    _, batch, scores = next(recommender.ranker.iterate_batches(histories, CandidateFilter()))
    if not scores.products:
        raise UserError(
            f"The scores of {saved.model.name} are not inner products, so a vector database cannot "
            "reproduce them. Write its lists with `recframe recommend --all`, or train item2vec."
        )
    return batch, scores


def _list_omitted_terms(model: Model[Any], batch: Batch) -> list[str]:
    """Return the names of the terms that are neither products nor biases."""
    names = []
    for part in model.get_score_parts():
        if part.weight and callable(part.score):
            scores = Scores.from_output(part.score(batch), batch)
            if scores.matrices or scores.cells:
                # A key begins with the name of its term, unless it is the base score's settings.
                match = re.match(r"[('\"]*([a-z]\w*)", str(part.key))
                names.append(match[1] if match else model.name)
    return names


def _join_queries(scores: Scores) -> NDArray[np.float32]:
    return _to_numpy(torch.cat([queries for queries, _ in scores.products], 1))


def _to_numpy(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().cpu().numpy()
