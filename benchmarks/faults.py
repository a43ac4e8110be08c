"""The checks of a long run that are too slow for the tests. Linux only.

python benchmarks/faults.py kills      # fifty kill -9s, each followed by a resume
python benchmarks/faults.py nodes      # two torchrun nodes on loopback, beside one process
python benchmarks/faults.py large      # 50 million rows; needs 4 GB of temporary disk
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch

SCRIPT = str(Path(__file__).parents[1] / "scripts/train.py")
KILLS, ROWS, CHUNK_ROWS = 50, 50_000_000, 1_000_000


def start(*arguments, launcher=()):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, *launcher, SCRIPT, *arguments], **quiet)


def finish(*processes):
    assert not any([process.wait() for process in processes])  # noqa: C419  (wait for all)


def progress(run):
    return torch.load(run / "last.ckpt")["progress"]


def compare_weights(first, second):
    torch.testing.assert_close(
        progress(first)["weights"], progress(second)["weights"], rtol=0, atol=0
    )
    print("The weights equal the unbroken run's.")


def nats(run):
    return json.loads((run / "metrics.json").read_text())["test_log_likelihood"]["ebm"]


def kills(folder):
    """A checkpoint is written every few steps, so that many kills land inside a write."""
    settings = ["data=two_gaussians", "data.rows=200", "loss=cd", "model.width=16", "model.depth=2"]
    settings += ["trainer.max_steps=2400", "trainer.val_check_interval=4", "optim.lr=1e-4"]
    finish(start(*settings, f"out={folder / 'whole'}"))
    run, chance, reached = folder / "broken", random.Random(0), []
    for _ in range(KILLS):
        seen = len(list(run.glob("events*")))
        process = start(f"resume={run}") if seen else start(*settings, f"out={run}")
        while (
            len(list(run.glob("events*"))) == seen
        ):  # a kill during the imports would test nothing
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.5))
        process.kill()
        process.wait()
        reached.append(progress(run)["steps_done"] if (run / "last.ckpt").exists() else 0)
    finish(start(f"resume={run}"))
    print(f"Killed after the checkpoints of steps {reached}.")
    compare_weights(folder / "whole", run)


def nodes(folder):
    def both(*arguments):
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        return [start(*arguments, launcher=[*launcher, f"--node-rank={rank}"]) for rank in (0, 1)]

    settings = ["data=moons", "trainer.max_steps=2000", "trainer.accelerator=cpu"]
    processes = [*settings, "trainer=ddp", "optim.batch_size=256"]
    finish(start(*settings, f"out={folder / 'one'}"))
    finish(*both(*processes, f"out={folder / 'whole'}"))
    print(f"Test nats: {nats(folder / 'one'):.3f} by one, {nats(folder / 'whole'):.3f} by two.")
    run = folder / "broken"
    first, second = both(*processes, f"out={run}")
    while not (run / "last.ckpt").exists() or not progress(run)["steps_done"]:
        time.sleep(0.1)
    subprocess.run(["pkill", "-9", "-P", str(second.pid)], check=True)
    assert first.wait() and second.wait()
    print(f"The second node was killed after step {progress(run)['steps_done']}.")
    finish(*both(f"resume={run}"))
    compare_weights(folder / "whole", run)


def large(folder):
    """Each column is a unit Gaussian about the sine of the one before, so the truth is known."""

    def chunks():
        for seed in range(ROWS // CHUNK_ROWS):
            x = np.random.default_rng(seed).standard_normal((10, CHUNK_ROWS), np.float32)
            for j in range(1, 10):
                x[j] += 2 * np.sin(x[j - 1])
            yield x

    array = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float32, (ROWS, 10))
    schema = pa.schema([(f"x{j}", pa.float32()) for j in range(10)])
    with pyarrow.parquet.ParquetWriter(folder / "rows.parquet", schema) as writer:
        for number, x in enumerate(chunks()):
            array[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS] = x.T
            writer.write_table(pa.table(list(x), schema=schema))
    array.flush()
    for suffix in ("parquet", "npy"):
        run, began, peak = folder / suffix, time.perf_counter(), 0
        process = start("data=table", f"data.path={folder}/rows.{suffix}", f"out={run}")
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
            peak = max(peak, int((status or "0").split()[0]))
            time.sleep(0.02)
        finish(process)
        print(
            f"{suffix}: {peak / 2**20:.2f} GiB private, {time.perf_counter() - began:.0f} s, "
            f"{nats(run):.3f} nats against a true {-5 * np.log(2 * np.pi * np.e):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    checks = {check.__name__: check for check in (kills, nodes, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    with tempfile.TemporaryDirectory() as temporary:
        checks[parser.parse_args().check](Path(temporary))
