"""Write embedder plug-ins for tests."""


def write_embedder_plugin(directory, name, embed_body):
    """Write a distribution whose entry point `name` has an `embed` method with `embed_body`."""
    (metadata_directory := directory / f"{name}-1.dist-info").mkdir(parents=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
    (metadata_directory / "METADATA").write_text(metadata)
    entry_points = f"[fedevent.embedders]\n{name} = {name}:Plugin\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    (directory / f"{name}.py").write_text(
        "import time, numpy as np\n"
        f"class Plugin:\n fingerprint = {name!r}\n def embed(self, texts):\n  {embed_body}\n"
    )
    return name
