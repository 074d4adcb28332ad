"""Models, texts and plain definitions that the tests share."""

import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
SMALL = "google/bert_uncased_L-2_H-128_A-2"  # real weights, 17 MB, in the catalog
DISTILBERT = "distilbert-base-uncased"
SMALL_NLI = "cross-encoder/nli-deberta-v3-xsmall"  # 280 MB
IS_SIMULATED = "SIMULATED_CUDA" in os.environ
MEASURES = ("precision", "recall", "f1")

WORDS = (  # noqa: SIM905
    "the a river bridge council voted slowly green engine train teacher apples after before "
    "winter opened closed never nine market unbelievably harbour song north doctor and with of"
).split()


def folder_of(model):
    """An encoder's files, for transformers' `from_pretrained`.

    Given a name, that asks the hub, and may move the cache to another commit in the middle of a
    run. Scorers made after that would share nothing with those made before.
    """
    from tests.internals.metric import model_folder

    return model_folder(model)


def sentences(count, seed, longest=20):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) + "." for _ in range(count)]


def corpus(count, seed=0):
    """Predictions, each with one to three references."""
    pool = sentences(3 * count, seed + 1000)
    return sentences(count, seed), [pool[3 * i : 3 * i + 1 + i % 3] for i in range(count)]


def stacked(scores):
    return torch.stack([getattr(scores, measure) for measure in MEASURES])


def assert_close(ours, theirs, tolerance=1e-6):
    ours, theirs = (
        stacked(x) if hasattr(x, "recall") else torch.as_tensor(x) for x in (ours, theirs)
    )
    torch.testing.assert_close(ours.double(), theirs.double(), atol=tolerance, rtol=0)


def by_definition(pred, ref, pred_weights, ref_weights):
    """Precision, recall and F1 from two texts' hidden states, written out plainly."""
    cosines = torch.cosine_similarity(pred[:, None].double(), ref[None].double(), dim=-1)
    weights = [torch.tensor(w, dtype=torch.float64) for w in (pred_weights, ref_weights)]
    precision = cosines.max(1).values @ weights[0] / weights[0].sum()
    recall = cosines.max(0).values @ weights[1] / weights[1].sum()
    return torch.stack([precision, recall, 2 * precision * recall / (precision + recall)])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for_port(port, process):
    """Until a process of ours listens there."""
    for _ in range(2400):
        assert process.poll() is None, process.stderr and process.stderr.read()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.25)
    raise TimeoutError(f"nothing listens on port {port}")


def start(*arguments, cwd=None, env=None, python=sys.executable, cuda=False):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    defaults = {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, "MASTER_PORT": str(free_port())}
    defaults |= {} if cuda else {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | defaults | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def with_cuda(*arguments):
    """Python's arguments for a program that gets the same GPU as these tests, real or simulated."""
    return [*(["-m", "tests.simulator"] if IS_SIMULATED else []), *arguments]


def stop(process):
    """End a process of ours, and those that it started."""
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        return


def finish(process, timeout=900):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        stop(process)
    assert process.returncode == 0, out[-3000:] + err[-6000:]
    return out


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def torchrun(processes, nodes=1, node=0, port=None):
    return [
        *("-m", "torch.distributed.run", "--nproc-per-node", processes),
        *("--nnodes", nodes, "--node-rank", node),
        *("--master-addr", "127.0.0.1", "--master-port", port or free_port()),
    ]


def end_rank():
    """Exit at once, since gloo's threads abort if they free a tensor while Python shuts down.

    `destroy_process_group` does not end them while a wrapped model still holds the group.
    """
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


def read_wandb(folder):
    """The history rows, config and metric definitions of the one offline run under `folder`."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, position, payload = path.read_bytes(), 7, b""
    found = {"history": [], "config": {}, "metrics": [], "files": path.parent / "files"}
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            record, payload = Record.FromString(payload), b""
            if record.HasField("history"):
                found["history"].append(_items(record.history.item))
            found["config"] |= _items(record.config.update)
            if record.HasField("metric"):
                found["metrics"].append(record.metric)
    return found


def _items(items):
    return {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items}


def curve(history, key):
    return [(row["trainer/global_step"], row[key]) for row in history if key in row]
