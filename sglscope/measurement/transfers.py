"""Tells how many failed KV transfers a router took for answers."""

import numpy as np
from numpy.typing import ArrayLike

from sglscope.model.samples import Floats


def unseen_by_router(transfers: ArrayLike, surplus: ArrayLike, router_failures: ArrayLike) -> Floats:
    """The router has counted some of them already, as when a client left before its transfer failed.

    No counter says which. But the router's answers exceed the decode servers' by those that it missed, and
    that is `surplus`. It is blurred by the times of the scrapes, so it is kept within what is possible.
    """
    failed = np.nan_to_num(transfers)
    return np.asarray(np.clip(np.nan_to_num(surplus), np.fmax(0, failed - router_failures), failed))
