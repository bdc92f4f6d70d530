-- Every settlement names its claim. A claim's id is never reused, so a worker that has lost its
-- job changes nothing. Locked rows are skipped, and the worker returns to them.

-- The wait before the n-th retry: between half of a doubling ceiling and all of it.
create function pgdrain.backoff(n integer, delay interval, max_delay interval) returns interval
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    return make_interval(secs => (1 + random()) / 2 * least(
        date_part('epoch', delay) * 2 ^ least(n, 64), date_part('epoch', max_delay)));
end $$;

create function pgdrain.free_slots(job_ids bigint[]) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    update pgdrain.slot set free_at = statement_timestamp()
    where job_id = any (job_ids) and free_at = 'infinity';
end $$;

-- Returns how many of the jobs it completed.
create function pgdrain.complete(claim_id bigint, job_ids bigint[]) returns integer
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    settings record;
    held tid[];
begin
    select kind.limited, kind.keep_completed > '0' as kept into settings
    from pgdrain.claim join pgdrain.kind on kind.id = claim.kind where claim.id = claim_id;

    held := array(
        select ctid from pgdrain.job where id = any (job_ids) and claim = claim_id
        for update skip locked
    );
    if settings.limited then
        perform pgdrain.free_slots(array(select id from pgdrain.job where ctid = any (held)));
    end if;
    if settings.kept then
        insert into pgdrain.history (id, created_at, kind, attempts, state, workspace, payload)
        select id, created_at, kind, failures + 1, 'completed', workspace, payload
        from pgdrain.job where ctid = any (held);
    end if;
    delete from pgdrain.job where ctid = any (held);
    return cardinality(held);
end $$;

-- Forgets claims whose jobs have all been settled. Recovery forgets any that are left over.
create function pgdrain.close(claim_ids bigint[]) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    delete from pgdrain.claim where ctid = any (array(
        select ctid from pgdrain.claim where id = any (claim_ids) for update skip locked
    ));
end $$;

-- The last statement of a handler's transaction. False means that it must roll back.
create function pgdrain.complete_now(claim_id bigint, job_id bigint) returns boolean
language plpgsql
set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan
set jit = off
set enable_seqscan = off
set enable_bitmapscan = off
as $$
begin
    perform from pgdrain.job
    where id = job_id and claim = claim_id and cancelled is null for update;
    if not found then
        return false;
    end if;
    return pgdrain.complete(claim_id, array[job_id]) = 1;
end $$;

-- Moves a locked job to history as cancelled. If it had absorbed others, the first of them comes
-- back to do their work.
create function pgdrain.discard(job pgdrain.job) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
begin
    delete from pgdrain.job as live where live.id = job.id;
    insert into pgdrain.history (id, created_at, kind, attempts, state, workspace, payload, code)
    values (
        job.id, job.created_at, job.kind, job.failures + (job.claim is not null)::integer,
        'cancelled', job.workspace, job.payload, job.code
    );
    if cardinality(job.merged) > 0 then
        delete from pgdrain.history where id = job.merged[1];
        update pgdrain.history set merged_into = job.merged[1] where id = any (job.merged);
        insert into pgdrain.job (
            id, created_at, kind, workspace, payload, priority, retry_limit, run_at, due, merged,
            scheduled_for, settled_at
        ) values (
            job.merged[1], job.created_at, job.kind, job.workspace, job.payload, job.priority,
            job.retry_limit, statement_timestamp(), true, job.merged[2:], job.scheduled_for,
            statement_timestamp()
        );
    end if;
end $$;

-- Ends an attempt that did not complete, for workers and for recovery alike. The outcome is
-- 'failed', which uses a retry, or 'snoozed', 'interrupted' or 'returned', which use none.
-- Returns what became of the job: those three, or retried, dead, cancelled, locked or stale.
create function pgdrain.settle(
    claim_id bigint, job_id bigint, outcome text, code pgdrain.failure_code, retryable boolean,
    location pgdrain.location, delay interval, fingerprint text
) returns text
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    now timestamptz := statement_timestamp();
    held pgdrain.job;
    settings pgdrain.kind;
begin
    select * into held from pgdrain.job
    where id = job_id and claim = claim_id for update skip locked;
    if not found then
        perform from pgdrain.job where id = job_id and claim = claim_id;
        return case when found then 'locked' else 'stale' end;
    end if;

    select * into settings from pgdrain.kind where id = held.kind;
    if settings.limited then
        perform pgdrain.free_slots(array[job_id]);
    end if;
    if held.cancelled then
        perform pgdrain.discard(held);
        return 'cancelled';
    end if;

    if code = 'jobs.invalid_payload' and fingerprint <> settings.fingerprint then
        -- Newer code is registered, and may well be able to read it.
        outcome := 'returned';
        code := null;
        delay := make_interval(secs => 1 + random());
    elsif outcome = 'failed' then
        held.failures := held.failures + 1;
        if not retryable or held.failures > held.retry_limit then
            delete from pgdrain.job where id = job_id;
            insert into pgdrain.dead_letter (
                id, created_at, kind, attempts, retry_limit, priority, workspace, payload, merged,
                scheduled_for, trace, code, retryable, location
            ) values (
                held.id, held.created_at, held.kind, held.failures, held.retry_limit, held.priority,
                held.workspace, held.payload, held.merged, held.scheduled_for, held.trace,
                settle.code, settle.retryable, settle.location
            );
            return 'dead';
        end if;
        outcome := 'retried';
        delay := coalesce(
            delay, pgdrain.backoff(held.failures, settings.retry_delay, settings.retry_max_delay));
    end if;

    if code is not null then
        held.code := code;
        held.retryable := retryable;
        held.location := location;
    end if;
    update pgdrain.job set
        claim = null, settled_at = now, failures = held.failures,
        twin = case when outcome = 'returned' and merged is null then twin end,
        run_at = coalesce(now + delay, run_at),   -- without a delay it keeps its place
        due = coalesce(delay <= '0', true),
        code = held.code, retryable = held.retryable, location = held.location
    where id = job_id;
    return outcome;
end $$;
