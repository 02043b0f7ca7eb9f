"""A kind of work as bytes: JSON and plain arrays, so that nothing in the database can run as code."""

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from shunter.routing.learning.evidence import Arm
from shunter.routing.learning.forecast import Penalties
from shunter.routing.learning.loss_tracker import LossTracker
from shunter.routing.learning.pacing import Pace
from shunter.routing.learning.workload import Workload
from shunter.tasks.plans.quality import QualityEstimate

_FORMAT = 1
_STORED_NAMES = {"reference_bills": "top_bills"}


def pack(workload: Workload) -> bytes:
    evidence = workload.evidence
    head = {
        "format": _FORMAT,
        "basis": workload.basis,
        "models": evidence.models,
        "arms": evidence.arms,
        "accounts": [
            [batch, a.quality_estimate, a.unmeasurable, a.saved, a.banked] for batch, a in workload.trackers.items()
        ],
        "paces": [[batch, pace.penalties, pace.shadows] for batch, pace in workload.paces.items()],
    }
    arrays: dict[str, Any] = {name: getattr(part, field) for name, (part, field) in _arrays(workload).items()}
    buffer = io.BytesIO()
    np.savez(buffer, head=np.frombuffer(json.dumps(head).encode(), np.uint8), **arrays)
    return zlib.compress(buffer.getbuffer(), 1)


def unpack(data: bytes) -> Workload:
    """Raises `ValueError` if the data is damaged or of another format."""
    try:
        stored = np.load(io.BytesIO(zlib.decompress(data)), allow_pickle=False)
        head = json.loads(stored["head"].tobytes())
        if head["format"] != _FORMAT:
            raise ValueError(f"the format {head['format']} is unknown")
        workload = Workload(head["models"][0], head["basis"])
        workload.evidence.models = head["models"]
        for stages, gate in head["arms"]:
            workload.evidence.add_arm(Arm(tuple(stages), gate))
        for batch, quality_estimate, *rest in head["accounts"]:
            tracker = workload.trackers[batch] = LossTracker()
            tracker.quality_estimate, (tracker.unmeasurable, tracker.saved, tracker.banked) = (
                QualityEstimate(*quality_estimate),
                rest,
            )
        workload.paces = {
            batch: Pace(penalties and Penalties(*penalties), shadows) for batch, penalties, shadows in head["paces"]
        }
        for name, (part, field) in _arrays(workload).items():
            setattr(part, field, stored[name])
    except (zlib.error, zipfile.BadZipFile, KeyError, TypeError) as error:
        raise ValueError("the data is damaged") from error
    return workload


def _arrays(workload: Workload) -> dict[str, tuple[object, str]]:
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
