"""Storing a workload as bytes. It uses only JSON and plain arrays, so that nothing in the database can run as code."""

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from shunter.routing.learning.evidence import Arm
from shunter.routing.learning.forecast import Penalties
from shunter.routing.learning.judges import JudgeRecord
from shunter.routing.learning.loss_tracker import LossTracker
from shunter.routing.learning.pacing import Pace
from shunter.routing.learning.workload import Workload
from shunter.tasks.plans.quality import QualityEstimate

_FORMAT = 1
# Arrays are stored under their attribute's name, except for these.
_STORED_NAMES = {
    "reference_bills": "top_bills",
    "variances": "doubts",
    "log_penalties": "log_prices",
    "by_exit": "kinds",
}


def pack(workload: Workload) -> bytes:
    evidence = workload.evidence
    header = {
        "format": _FORMAT,
        "basis": workload.basis,
        "models": evidence.models,
        "arms": evidence.arms,
        "accounts": [
            [batch, t.quality_estimate, t.unmeasurable, t.saved, t.banked] for batch, t in workload.trackers.items()
        ],
        "judges": workload.judge_records,
        "paces": [[batch, pace.penalties, pace.shadows] for batch, pace in workload.paces.items()],
    }
    arrays: dict[str, Any] = {name: getattr(part, field) for name, (part, field) in _arrays(workload).items()}
    buffer = io.BytesIO()
    np.savez(buffer, head=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return zlib.compress(buffer.getbuffer(), 1)


def unpack(data: bytes) -> Workload:
    """Load a stored workload. Raises `ValueError` if the data is damaged or of another format."""
    try:
        stored = np.load(io.BytesIO(zlib.decompress(data)), allow_pickle=False)
        header = json.loads(stored["head"].tobytes())
        if header["format"] != _FORMAT:
            raise ValueError(f"the format {header['format']} is unknown")
        workload = Workload(header["models"][0], header["basis"])
        workload.evidence.models = header["models"]
        for stages, gate in header["arms"]:
            workload.evidence.add_arm(Arm(tuple(stages), gate))
        for batch, quality_estimate, *totals in header["accounts"]:
            tracker = workload.trackers[batch] = LossTracker()
            tracker.quality_estimate = QualityEstimate(*quality_estimate)
            tracker.unmeasurable, tracker.saved, tracker.banked = totals
        workload.paces = {
            batch: Pace(penalties and Penalties(*penalties), shadows) for batch, penalties, shadows in header["paces"]
        }
        workload.judge_records = {name: JudgeRecord(*counts) for name, counts in header.get("judges", {}).items()}
        for name, (part, field) in _arrays(workload).items():
            setattr(part, field, stored[name])
    except (zlib.error, zipfile.BadZipFile, KeyError, TypeError) as error:
        raise ValueError("the data is damaged") from error
    return workload


def _arrays(workload: Workload) -> dict[str, tuple[object, str]]:
    """Map the stored name of each of the workload's arrays to the object and attribute that hold it."""
    evidence = workload.evidence
    parts: dict[str, object] = {"work": workload, "evidence": evidence}
    parts |= {name: getattr(evidence, name) for name in ("words", "index", "losses", "shares", "scores", "lengths")}
    parts |= {f"account{batch}": tracker for batch, tracker in workload.trackers.items()}
    return {
        f"{name}.{_STORED_NAMES.get(field, field)}": (part, field)
        for name, part in parts.items()
        for field, value in vars(part).items()
        if isinstance(value, np.ndarray)
    }
