"""Time a method with its imports, models and compiled functions loaded.

The arguments are a module, and those of its `main`: an input file, an output directory and others.
`main` first runs on one block of the demo's posts, so no cache holds any post of the input.
"""

import sys
import time
from importlib import import_module
from pathlib import Path

from fedevent.data.messages import read_messages, write_messages
from simulations import DEMO_DIRECTORY

SECONDS_FILE = "seconds.txt"  # in the output directory


def main(module_name: str, input_path: str, output_directory: str, *arguments: str) -> None:
    run_method = import_module(module_name).main
    warm_up_path = Path(output_directory, "warm-up.jsonl")
    write_messages(read_messages(DEMO_DIRECTORY / "en.jsonl").assign(block=1), warm_up_path)
    run_method(str(warm_up_path), output_directory, *arguments)
    start_time = time.perf_counter()
    run_method(input_path, output_directory, *arguments)
    Path(output_directory, SECONDS_FILE).write_text(f"{time.perf_counter() - start_time:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
