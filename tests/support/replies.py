"""Hand-made replies of SGLang, for the cases that no recording holds."""

import json
import time
from datetime import UTC, datetime


def rank(dp_rank=0, **fields):
    return {
        "dp_rank": dp_rank,
        "num_running_reqs": 3,
        "num_waiting_reqs": 1,
        "num_used_tokens": 1024,
        "num_total_tokens": 1500,
        "max_total_num_tokens": 4096,
        "token_usage": 0.25,
        **fields,
    }


def loads_body(*ranks, sent_at=None, **envelope):
    moment = datetime.fromtimestamp(time.time() if sent_at is None else sent_at, UTC)
    reply = {"timestamp": moment.isoformat(), "version": "1.0.1", "loads": ranks or [rank()], **envelope}
    return json.dumps(reply).encode()


def get_load_body():
    return b'[{"dp_rank": null, "num_reqs": 7, "num_waiting_reqs": 2, "num_tokens": 900}]'


def metrics_body(*lines):
    return "".join(f"sglang:{line}\n" for line in lines).encode()
