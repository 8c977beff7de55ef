"""Run a deployment on loopback, with no proxy. Arguments: client directory, output directory."""

import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from simulations.client_files import find_client_files


def find_free_port() -> int:
    """Return an unused loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main(client_directory: Path, output_directory: Path) -> None:
    """Initialize a deployment, start the server and one site per file, and wait for one run."""
    files, port = find_client_files(client_directory), find_free_port()
    init_options = ["--sites", ",".join(files), "--host", "127.0.0.1", "--port", port, "--every", 0]
    subprocess.run(
        _build_deploy_command("init", "--folder", output_directory, *init_options), check=True
    )
    with ExitStack() as services:

        def start_service(*arguments: object) -> subprocess.Popen[bytes]:
            service = services.enter_context(subprocess.Popen(_build_deploy_command(*arguments)))
            services.callback(service.terminate)
            return service

        server = start_service("server", output_directory / "server", "--port", port)
        while server.poll() is None and subprocess.call(
            _build_deploy_command("status", "--folder", output_directory)
        ):
            time.sleep(2)
        for name, file in files.items():
            shutil.copy(file, output_directory / "sites" / name / "inbox")
            start_service("site", output_directory / "sites" / name, "--port", find_free_port())
        sys.exit(
            start_service("run", "--folder", output_directory, "--min-sites", len(files)).wait()
        )


def _build_deploy_command(*arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "fedevent", "deploy", *map(str, arguments)]


if __name__ == "__main__":
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(1)
    )  # unwinds the stack, which stops the services
    main(Path(sys.argv[1]), Path(sys.argv[2]))
