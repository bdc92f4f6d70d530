-- One job, wherever it is. $1 id, $2 workspace or null.
select kind.name, found.* from (
    select job.id, job.kind, job.workspace, job.payload,
        case when job.claim is not null then 'running'
             when job.run_at > now() then 'delayed' else 'waiting' end as state,
        job.failures + (job.claim is not null)::integer as attempts,
        job.created_at, job.run_at, null::timestamptz as finished_at,
        job.code::text, job.retryable, job.location::text, null::bigint as merged_into
    from pgdrain.job where id = $1
    union all
    select id, kind, workspace, payload, 'dead', attempts, created_at, null, died_at,
        code, retryable, location, null
    from pgdrain.dead_letter where id = $1
    union all
    select id, kind, workspace, payload, state, attempts, created_at, null, finished_at,
        code, null, null, merged_into
    from pgdrain.history where id = $1
) as found
join pgdrain.kind on kind.id = found.kind
where $2::text is null or found.workspace = $2
