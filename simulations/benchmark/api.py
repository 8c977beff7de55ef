"""Detect events through the Python API. Arguments: input file, output directory, model."""

import sys
from pathlib import Path

import pandas as pd

from fedevent import EventDetector
from fedevent.output.writers import write_predictions


def main(input_path: str, output_directory: str, model_directory: str) -> None:
    messages = pd.read_json(input_path, lines=True, dtype=False, convert_dates=False)
    predictions = EventDetector(model_directory).fit(messages).predictions_
    write_predictions(predictions, Path(output_directory, "predictions.jsonl"))


if __name__ == "__main__":
    main(*sys.argv[1:])
