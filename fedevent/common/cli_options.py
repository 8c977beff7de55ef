"""Command-line options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedevent.common.defaults import ClustererKind

EmbedderOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="mbert, mbert-12, minilm, mctm, mctm:PATH, an adapter or a Hugging Face encoder.",
    ),
]
ClustererOption = Annotated[
    ClustererKind | None, Option(help="The clustering algorithm. Average linkage is more accurate.")
]
SeedOption = Annotated[int, Option(min=0, help="The random seed.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Override a setting. Repeatable."),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
OutOption = Annotated[Path, Option("--out", metavar="DIR", help="The output directory.")]
TimeoutOption = Annotated[
    float, Option("--timeout", min=1, help="Seconds to wait for clients in each round.")
]
