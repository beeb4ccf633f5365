"""Fixtures for any test in this folder: `postgres`, `database`, `s3`, `mlflow_server` and `slurm`."""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from tests.services.daemons import (
    LOOPBACK,
    PASSWORD,
    Daemon,
    free_port,
    listens,
    program,
    slurm_says,
    wait_until,
)

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
MinJobAge=3600
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=2 RealMemory=64000
PartitionName=work Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@pytest.fixture(scope="session")
def postgres():
    """A daemon whose `uri`, with a password, lacks only a database's name."""
    psycopg = pytest.importorskip("psycopg")
    initdb, server = program("initdb", "postgresql"), program("postgres", "postgresql")
    # It refuses to run as root.
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    uri = f"postgresql://lobule:{PASSWORD}@{LOOPBACK}:{port}"

    def accepts():
        try:
            psycopg.connect(f"{uri}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        shutil.chown(folder, user or os.getuid())
        setup = [
            initdb,
            "-D",
            "data",
            "-U",
            "lobule",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
        ]
        subprocess.run(setup, cwd=folder, user=user, check=True, capture_output=True)
        command = [server, "-D", "data", "-h", LOOPBACK, "-p", port, "-k", folder, "-F"]
        with Daemon(command, folder / "log", accepts, uri, cwd=folder, user=user) as daemon:
            yield daemon


def new_database(postgres):
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with closing(psycopg.connect(f"{postgres.uri}/postgres")) as connection:
        connection.autocommit = True
        connection.cursor().execute(f"CREATE DATABASE {name}")
    return f"{postgres.uri}/{name}"


@pytest.fixture
def database(postgres):
    """The URI of an empty database."""
    return new_database(postgres)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """With the bucket `study`. The environment points every client at it, and at nothing else."""
    boto3, port = pytest.importorskip("boto3"), free_port()
    folder, uri = tmp_path_factory.mktemp("s3"), f"http://{LOOPBACK}:{port}"
    command = [program("moto_server", "moto"), "-H", LOOPBACK, "-p", port]
    (folder / "empty").touch()
    variables = {
        "AWS_ENDPOINT_URL": uri,
        "MLFLOW_S3_ENDPOINT_URL": uri,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "empty"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "empty"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(variable)
        for variable, value in variables.items():
            patch.setenv(variable, value)
        with Daemon(command, folder / "log", lambda: listens(port), uri) as daemon:
            boto3.client("s3", endpoint_url=uri).create_bucket(Bucket="study")
            yield daemon


@pytest.fixture(scope="session")
def mlflow_server(postgres, s3, tmp_path_factory):
    """With its runs in PostgreSQL and their files in S3."""
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [program("mlflow", "mlflow"), "server", "--host", LOOPBACK, "--port", port, "--workers", 1]
    command += ["--backend-store-uri", new_database(postgres), "--artifacts-destination", "s3://study/mlflow"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    uri = f"http://{LOOPBACK}:{port}"
    with Daemon(
        command, folder / "log", lambda: listens(port), uri, cwd=folder, env=os.environ | quiet
    ) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def slurm():
    """The overrides for one node with two cores, where the partition `urgent` pre-empts the default one."""
    munged, controller, node = program("munged", "munge"), *(program(n, n) for n in ("slurmctld", "slurmd"))
    program("sbatch", "slurm-client")
    address = socket.gethostbyname(socket.gethostname())
    if not ipaddress.ip_address(address).is_loopback:
        pytest.skip(f"Slurm listens where this machine's name points, and {address} isn't loopback")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        folder.chmod(0o755)
        (folder / "spool").mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        ports = {"controller_port": free_port(), "node_port": free_port()}
        (folder / "slurm.conf").write_text(
            SLURM_CONF.format(host=host, address=address, user=getpass.getuser(), folder=folder, **ports)
        )
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        munge = [munged, "--foreground", f"--socket={folder}/munge.socket"]
        munge += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        with (
            Daemon(munge, folder / "munge.log", (folder / "munge.socket").exists),
            Daemon([controller, "-D"], folder / "controller.log", lambda: slurm_says("sinfo", "-h")),
            Daemon([node, "-D"], folder / "node.log", lambda: slurm_says("sinfo", "-ho%t") == "idle"),
        ):
            yield ["launcher=slurm", "launcher.threads=1", "device=cpu"]
            slurm_says("scancel", "--me")
            wait_until(lambda: not slurm_says("squeue", "-h"))
