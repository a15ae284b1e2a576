"""Find the pictures in a folder that are most like a query, which is a picture or a text.

    python scripts/search_images.py [QUERY] [--folder FOLDER] [--index pictures.npy] [--model MODEL]

The index is kept, and later runs embed only new pictures. The default model is small, but was not trained
to embed: search it by picture. For text queries, name a model or an adapter that was.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np

from jaxmm import Engine, Request, run_batch

DEMO_FILES = Path(__file__).parent / "demo_files"
PROMPT = "Represent the given image."


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=str(DEMO_FILES / "cat.jpg"))
    parser.add_argument("--folder", default=DEMO_FILES)
    parser.add_argument("--index", type=Path, default="pictures.npy")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pooling", default="mean", help="last, for most models that were trained to embed")
    options = parser.parse_args(arguments)

    settings = {"do_image_splitting": False} if "SmolVLM" in options.model else None
    query = Request(PROMPT, images=options.query) if os.path.isfile(options.query) else Request(options.query)
    with Engine(options.model, mm_processor_kwargs=settings) as engine:
        run_batch(engine, options.folder, options.index, prompt=PROMPT, embed=True, pooling=options.pooling)
        (result,) = engine.embed([query], pooling=options.pooling)

    ids = json.loads(options.index.with_suffix(".ids.json").read_text())
    similarities = np.load(options.index) @ result.embedding  # embeddings have length 1, so these are cosines
    for row in np.argsort(-similarities)[:5]:
        print(f"{similarities[row]:.3f}  {ids[row]}")


if __name__ == "__main__":
    main()
