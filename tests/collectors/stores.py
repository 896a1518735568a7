"""Questions that the tests of a running collector ask of its store."""

from tests.support.waiting import wait_for


def reaches(store, state, detail="", name="a"):
    """Wait for a target to be in a state, and return what is known of it then."""

    def matching():
        info = store.target(name)
        return info.state == state and detail in str(info.detail) and info

    try:
        return wait_for(matching)
    except AssertionError as error:
        error.add_note(repr(store.target(name)))
        raise


def polls(store, name="a"):
    return store.series(name, ["up"])["up"].ravel().tolist()


def wait_for_polls(store, count, name="a"):
    wanted = len(polls(store, name)) + count
    wait_for(lambda: len(polls(store, name)) >= wanted)


def event_kinds(store):
    return [event.kind for event in store.events() if event.kind in ("gap", "recovery", "restart")]
