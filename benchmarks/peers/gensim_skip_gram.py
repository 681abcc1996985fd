"""Train gensim's skip-gram, in the peers' environment.

    gensim_skip_gram.py DIRECTORY SETTINGS

DIRECTORY holds corpus.txt, whose words are item indices, and gets vectors.npz. SETTINGS are
gensim's, in JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from gensim.models import Word2Vec


def main() -> None:
    directory, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    corpus = str(directory / "corpus.txt")
    model = Word2Vec(sg=1, sample=0, min_count=1, workers=os.cpu_count(), **settings)
    model.build_vocab(corpus_file=corpus)
    start = time.perf_counter()
    model.train(corpus_file=corpus, total_words=model.corpus_total_words, epochs=model.epochs)
    seconds = time.perf_counter() - start
    rows = [model.wv.key_to_index[str(item)] for item in range(len(model.wv))]
    target, context = model.wv.vectors[rows], model.syn1neg[rows]
    np.savez(directory / "vectors.npz", target=target, context=context, seconds=seconds)


if __name__ == "__main__":
    main()
