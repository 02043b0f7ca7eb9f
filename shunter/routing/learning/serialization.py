"""A kind of work as bytes: JSON and plain arrays, so that nothing in the database can run as code."""

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from shunter.routing.learning.evidence import Arm
from shunter.routing.learning.forecast import Prices
from shunter.routing.learning.loss_tracker import Account
from shunter.routing.learning.pacing import Pace
from shunter.routing.learning.workload import Work
from shunter.tasks.plans.quality import Tally

_FORMAT = 1


def pack(work: Work) -> bytes:
    evidence = work.evidence
    head = {
        "format": _FORMAT,
        "basis": work.basis,
        "models": evidence.models,
        "arms": evidence.arms,
        "accounts": [[batch, a.tally, a.unmeasurable, a.saved, a.banked] for batch, a in work.accounts.items()],
        "paces": [[batch, pace.prices, pace.shadows] for batch, pace in work.paces.items()],
    }
    arrays: dict[str, Any] = {name: getattr(part, field) for name, (part, field) in _arrays(work).items()}
    buffer = io.BytesIO()
    np.savez(buffer, head=np.frombuffer(json.dumps(head).encode(), np.uint8), **arrays)
    return zlib.compress(buffer.getbuffer(), 1)


def unpack(data: bytes) -> Work:
    """Raises `ValueError` if the data is damaged or of another format."""
    try:
        stored = np.load(io.BytesIO(zlib.decompress(data)), allow_pickle=False)
        head = json.loads(stored["head"].tobytes())
        if head["format"] != _FORMAT:
            raise ValueError(f"the format {head['format']} is unknown")
        work = Work(head["models"][0], head["basis"])
        work.evidence.models = head["models"]
        for rungs, gate in head["arms"]:
            work.evidence.add_arm(Arm(tuple(rungs), gate))
        for batch, tally, *rest in head["accounts"]:
            account = work.accounts[batch] = Account()
            account.tally, (account.unmeasurable, account.saved, account.banked) = Tally(*tally), rest
        work.paces = {batch: Pace(prices and Prices(*prices), shadows) for batch, prices, shadows in head["paces"]}
        for name, (part, field) in _arrays(work).items():
            setattr(part, field, stored[name])
    except (zlib.error, zipfile.BadZipFile, KeyError, TypeError) as error:
        raise ValueError("the data is damaged") from error
    return work


def _arrays(work: Work) -> dict[str, tuple[object, str]]:
    evidence = work.evidence
    parts: dict[str, object] = {"work": work, "evidence": evidence}
    parts |= {name: getattr(evidence, name) for name in ("words", "index", "losses", "shares", "scores", "lengths")}
    parts |= {f"account{batch}": account for batch, account in work.accounts.items()}
    return {
        f"{name}.{field}": (part, field)
        for name, part in parts.items()
        for field, value in vars(part).items()
        if isinstance(value, np.ndarray)
    }
