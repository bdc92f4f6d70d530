"""Compares the ledger with the database, once the queue has been worked off."""

from collections import Counter

from tests.soak import ledger
from tests.soak.jobs import Doomed, FollowUp, Once, Sync, service
from tests.support import audit


class Verdict:
    def __init__(self):
        self.counts = {}
        self.failures = []

    def refuse(self, what, found):
        """Fail if anything was found."""
        if found:
            self.failures.append(f"{what}: {len(found):,}, such as {sorted(found)[:5]}")


async def judge(connection):
    verdict, events = Verdict(), ledger.read()
    produced = {row["token"]: row for row in await connection.fetch("select * from produced")}
    _judge_commits(verdict, events, produced)
    await _judge_outcomes(verdict, events, produced, connection)
    await _judge_effects(verdict, produced, connection)
    await _judge_limits(verdict, connection)
    for what, count in (await audit.leftovers(connection)).items():
        verdict.failures.append(f"stranded {what}: {count:,}")

    faults = [reason for (reason,) in events["fault"]]
    verdict.counts["outages that workers reported"] = len(faults)
    verdict.counts["drains that returned a report"] = len(events["drained"])
    verdict.refuse("faults other than outages", [f for f in faults if "Cannot reach" not in f])
    return verdict


def _judge_commits(verdict, events, produced):
    tried, confirmed, rolled_back = (
        {token for tokens in events[event] for token in tokens}
        for event in ("committing", "committed", "rolled back")
    )
    verdict.counts["jobs committed"] = len(produced)
    verdict.counts["jobs rolled back"] = len(rolled_back)
    verdict.counts["jobs whose commit got no answer"] = len(tried - confirmed)
    verdict.counts["  of which committed"] = len((tried - confirmed) & produced.keys())
    verdict.refuse("confirmed commits that were lost", confirmed - produced.keys())
    verdict.refuse("jobs that exist without a commit", produced.keys() - tried)

    # By token as well as id, since a crash may give an uncommitted job's id to another.
    committed = {
        (row["name"], row["job_id"], 0 if row["name"] == Sync.spec.name else token)
        for token, row in produced.items()
    }
    ran = {tuple(run) for run in events["started"] if run[0] != FollowUp.spec.name}
    verdict.refuse("jobs that ran without a commit", ran - committed)


async def _judge_outcomes(verdict, events, produced, connection):
    outcomes = await connection.fetch("""
        select id, state, merged_into, null as code from pgdrain.history
        union all select id, 'dead', null, code from pgdrain.dead_letter
    """)
    states = {row["id"]: row["state"] for row in outcomes}
    names = {row["job_id"]: row["name"] for row in produced.values()}
    finished = Counter(job_id for (job_id,) in events["finished"])
    started = {job_id: name for name, job_id, _ in events["started"]}

    verdict.counts |= {f"jobs {state}": n for state, n in Counter(states.values()).items()}
    verdict.counts["attempts started"] = len(events["started"])
    verdict.counts["repeats of a handler that had finished"] = finished.total() - len(finished)
    verdict.refuse("committed jobs with no outcome", names.keys() - states.keys())
    verdict.refuse(
        "jobs with two outcomes",
        [job_id for job_id, n in Counter(row["id"] for row in outcomes).items() if n > 1],
    )

    def is_right(job_id, state, merged_into, code):
        if names.get(job_id) == Doomed.spec.name:
            return code == "jobs.range_failure"
        if state == "merged":
            return names.get(job_id) == Sync.spec.name and states.get(merged_into) == "completed"
        # One that completes in its transaction may be killed before it can note that it has.
        done = job_id in finished or started.get(job_id) == Once.spec.name
        return state == "completed" and done

    verdict.refuse("wrong outcomes", [tuple(row) for row in outcomes if not is_right(*row)])
    verdict.refuse(
        "changes that no run of their singleton saw",
        [t for t, row in produced.items() if row["name"] == Sync.spec.name and not row["seen"]],
    )


async def _judge_effects(verdict, produced, connection):
    expected = Counter(token for token, row in produced.items() if row["name"] == Once.spec.name)
    verdict.counts["effects due exactly once"] = len(expected)
    follow_ups = f"""select (payload ->> 'n')::bigint from pgdrain.history
        where kind = (select id from pgdrain.kind where name = '{FollowUp.spec.name}')"""
    for what, query in (("effects", "select token from effect"), ("follow-up jobs", follow_ups)):
        found = Counter(token for (token,) in await connection.fetch(query))
        verdict.refuse(f"{what} missing", expected - found)
        verdict.refuse(f"{what} repeated", found - expected)


async def _judge_limits(verdict, connection):
    for job in service.catalog:
        spec, peaks = job.spec, {}
        if spec.singleton:
            per = ["workspace_id", *(() if spec.singleton is True else spec.singleton)]
            peaks["singleton"] = await audit.most_live(connection, job, per), 1
        if limit := spec.concurrency:
            peaks["limit"] = await audit.most_live(connection, job, limit.per), limit.count
        if spec.rate:
            peaks["rate"] = await audit.most_in_window(connection, job), spec.rate.count
        for rule, (peak, allowed) in peaks.items():
            verdict.counts[f"most claims under {spec.name}'s {rule} of {allowed}"] = peak
            if not 0 < peak <= allowed:
                verdict.failures.append(f"{spec.name} had {peak} claims at a {rule} of {allowed}")
