"""`python -m tests.drills [SESSION...]` stages the drills on real SGLang, and prints their score."""

import sys

from tests.drills import breaks, deploys, remedies, review, stage
from tests.drills.estimates import estimates
from tests.drills.messages import Inboxes
from tests.drills.options import read_options
from tests.drills.plan import SESSIONS
from tests.drills.recording import Recording
from tests.drills.score import scores, usual_of


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def report(score, remedy="", failures=()):
    """Prints the row of a drill, and returns what it missed."""
    misses = [*score.misses, *score.miscounts, *failures]
    found = ", ".join(f"`{finding.rule}`" for finding in score.findings)
    delay = "" if score.delay_s is None else f"{score.delay_s:.0f} s"
    row(score.name, f"{score.hurt_share:.0%}", found, delay, remedy, "; ".join(misses))
    return misses


def report_estimates(drills):
    names = ("requests_per_s", "output_tokens_per_s", "ttft_mean_s", "ttft_p99_s", "tpot_mean_s")
    print("\nThe error of each estimate from the server's log:\n")
    row("Drill", *names)
    row(*["---"] * 6)
    for drill, pairs in drills.items():
        errors = {name: f"{ours / theirs - 1:+.0%}" for name, (ours, theirs) in pairs.items()}
        row(drill, *(errors.get(name, "") for name in names))


def report_deploys(path, seed, again):
    """Prints the verdict on each restart and the errors of the review, and returns what they missed."""
    if again:
        store = deploys.replayed(recording := Recording.load(path))
    else:
        recording, store = deploys.run(seed)
        recording.save(path)
    row("Launch", "Verdict")
    row("---", "---")
    for launch, deploy in (verdicts := deploys.verdicts(recording, store)).items():
        row(launch.name, str(deploy and deploy.message))
    off = review.errors(store, recording.requests)
    print("\nThe review is off by:", ", ".join(f"{name} {error:+.1f}" for name, error in off.items()), "\n")
    return deploys.misses(verdicts)


def main():
    broken = [each.name for each in breaks.BREAKS]
    names = [*(session.name for session in SESSIONS), "deploys", "breaks", *broken]
    options = read_options(__doc__, names)
    missed = []
    if not options.sessions or "deploys" in options.sessions:
        missed += report_deploys(options.out / "deploys.json.xz", options.seed, options.again)
        if options.sessions == ["deploys"]:
            return 1 if missed else 0
    if not options.sessions or {"breaks", *broken} & {*options.sessions}:
        chosen = [name for name in options.sessions if name in broken]
        missed += breaks.run(chosen, options.out / "breaks", options.again)
        if options.sessions and {*options.sessions} <= {"breaks", *broken}:
            return 1 if missed else 0

    def run(session, inboxes=None):
        path = options.out / f"{session.name}.json.xz"
        if options.again:
            return (recording := Recording.load(path)), recording.play()
        recording, store = stage.run(session, options.seed, inboxes)
        recording.save(path)
        return recording, store

    row("Drill", "Requests hurt", "Findings", "Found after", "With the remedy", "Misses")
    row(*["---"] * 6)
    estimated = {}
    for session in (each for each in SESSIONS if each.name in options.sessions or not options.sessions):
        with Inboxes() as inboxes:
            recording, store = run(session, inboxes)
        estimated |= estimates(recording)
        if not options.again:
            missed += (untold := inboxes.misses(recording, store))
            delays = inboxes.delays(recording, store)
            row(
                f"Messages of {session.name}",
                "",
                "",
                f"{max(delays):.0f} s" if delays else "",
                "",
                "; ".join(untold),
            )
        for score in scores(recording, store):
            if not (
                score.causes and (flag := next(filter(None, map(remedies.named_in, score.findings)), None))
            ):
                missed += report(score)
                continue
            share = remedies.hurt_share(
                run(remedies.retrial(session, score.name, flag))[0], usual_of(recording)
            )
            failures = ["the remedy did not help"] if share > score.hurt_share / 2 else []
            missed += report(score, f"`{' '.join(flag)}`: {share:.0%} hurt", failures)
    report_estimates(estimated)
    return 1 if missed else 0


sys.exit(main())
