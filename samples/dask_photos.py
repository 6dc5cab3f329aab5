"""Classify a folder of photos on a Dask cluster. Needs: pip install ".[all]" "dask[distributed]"

    python samples/dask_photos.py mobilenet_v2.tflite photos/ [--scheduler tcp://host:8786]

With no arguments, a small graph names the main colour of a few pictures that are made on the spot.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from dask.distributed import Client
from PIL import Image

import dynfuse as df
from dynfuse.photos import photo_as_input

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".webp"}


def classify(path: Path, model: df.Model) -> int:
    return int(model(photo_as_input(path, model.inputs[0])).argmax())


def classify_folder(client: Client, model: df.Model, folder: Path) -> dict[str, int]:
    """Every worker must be able to read `folder`."""
    paths = sorted(path.absolute() for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
    # The model travels once, as its graph and options, and each worker compiles it for its own processor.
    on_workers = client.scatter(model, broadcast=True, hash=False)
    classes = client.gather(client.map(classify, paths, model=on_workers))
    return {path.name: number for path, number in zip(paths, classes, strict=True)}


def colour_demo(folder: Path) -> df.Graph:
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (80, 60), colour).save(folder / f"{colour}.png")
    g = df.Graph()
    g.output(g.mean(g.conv2d(g.input("photo", (1, 32, 32, 3)), np.eye(3).reshape(3, 1, 1, 3)), (1, 2)))
    return g


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a folder of photos on a Dask cluster.")
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--scheduler", help="a running cluster's address; by default two local workers are started")
    arguments = parser.parse_args()

    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as demo,
        Client(arguments.scheduler, **({} if arguments.scheduler else local)) as client,
    ):
        folder = arguments.folder if arguments.model else Path(demo)
        graph = df.load(arguments.model) if arguments.model else colour_demo(folder)
        model = df.compile(graph, threads=1)  # Dask already keeps every core busy
        for name, number in classify_folder(client, model, folder).items():
            print(f"{name}: class {number}")


if __name__ == "__main__":
    main()
