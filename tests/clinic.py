"""A node as a real process on loopback, with DCMTK as its PACS and planning system."""

import socket
import subprocess
from contextlib import closing

from sctnode.cli.demo import free_port
from sctnode.node.store import Store
from support import ENVIRONMENT, SCTNODE, dcmtk, run, wait_until


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Clinic:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.config, self.data_dir = folder / "sctnode.toml", folder / "data"
        self.port, self.tps_port = free_port(), free_port()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def configure(self, more="", quiet_seconds=1):
        self.config.write_text(
            f"""
            [node]
            ae_title = "SCT"
            port = {self.port}
            data_dir = "data"
            quiet_seconds = {quiet_seconds}
            [[sources]]
            ae_title = "PACS"
            [[destinations]]
            ae_title = "TPS"
            host = "127.0.0.1"
            port = {self.tps_port}
            {more}"""
        )

    def start(self, name, port, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(map(str, command), stdout=log, stderr=log, env=ENVIRONMENT)
        self.processes.append(process)
        wait_until(lambda: process.poll() is not None or is_listening(port))
        assert process.poll() is None, self.log(name)
        return process

    def start_node(self, **settings):
        self.configure(**settings)
        return self.start("node", self.port, *SCTNODE, "serve", "--config", self.config)

    def start_tps(self):
        (inbox := self.folder / "tps").mkdir()
        options = ["-v", "+xi", "+uf", "-od", inbox]  # implicit VR only; never overwrite
        self.start("tps", self.tps_port, dcmtk("storescp"), *options, self.tps_port)
        return inbox

    def call(self, program, *arguments, calling="PACS", called="SCT"):
        titles = ["-aet", calling, "-aec", called]
        return run(dcmtk(program), "-v", *titles, "127.0.0.1", self.port, *arguments, check=False)

    def push(self, *arguments):
        result = self.call("storescu", "+sd", *arguments)
        assert result.returncode == 0, result.stderr

    def job(self):
        with closing(Store(self.data_dir)) as store:
            (job,) = store.jobs()
        return job

    def wait_for(self, state):
        wait_until(
            lambda: self.job()["state"] not in {"receiving", "converting", "sending"} - {state}
        )
        assert self.job()["state"] == state, self.job()["reason"]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()
