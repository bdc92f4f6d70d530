-- Stores a service's declarations, touching only its own kinds. A worker registers only
-- declarations that were never seen, and leaves alone a kind whose stored policy differs.
create function pgdrain.register(service jsonb, migrating boolean) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    entry jsonb;
    wanted pgdrain.kind;
    stored pgdrain.kind;
begin
    perform pg_advisory_xact_lock(hashtext('pgdrain.register'), 0);
    insert into pgdrain.declaration values (service ->> 'fingerprint') on conflict do nothing;
    if not found and not migrating then
        return;
    end if;

    for entry in select jsonb_array_elements(service -> 'kinds') loop
        wanted := jsonb_populate_record(null::pgdrain.kind, entry);
        select * into stored from pgdrain.kind where name = wanted.name;
        if not found then
            insert into pgdrain.kind (
                name, fingerprint, fields, scoped, timeout, retry_limit, retry_delay,
                retry_max_delay, keep_completed, debounce, policy
            ) values (
                wanted.name, wanted.fingerprint, wanted.fields, wanted.scoped, wanted.timeout,
                wanted.retry_limit, wanted.retry_delay, wanted.retry_max_delay,
                wanted.keep_completed, wanted.debounce, wanted.policy
            ) returning * into stored;
        elsif stored.policy <> wanted.policy then
            continue when not migrating;
            perform pgdrain.change_policy(stored.id, wanted.policy);
        end if;

        update pgdrain.kind set
            fingerprint = wanted.fingerprint, fields = wanted.fields, scoped = wanted.scoped,
            timeout = wanted.timeout, retry_limit = wanted.retry_limit,
            retry_delay = wanted.retry_delay, retry_max_delay = wanted.retry_max_delay,
            keep_completed = wanted.keep_completed, debounce = wanted.debounce
        where id = stored.id and fingerprint <> wanted.fingerprint;

        delete from pgdrain.declared_schedule
        where kind = stored.id and not entry -> 'schedules' ? key;
        insert into pgdrain.declared_schedule as old (
            kind, key, declared, cron, time_zone, workspace, payload, next_at, planned)
        select stored.id, key, true, value ->> 'cron', value ->> 'time_zone',
            coalesce(value -> 'payload' ->> 'workspace_id', ''), (value -> 'payload')::json,
            now(), false
        from jsonb_each(entry -> 'schedules')
        on conflict on constraint declared_schedule_pkey do update set
            cron = excluded.cron, time_zone = excluded.time_zone, workspace = excluded.workspace,
            payload = excluded.payload,
            next_at = case when (old.cron, old.time_zone) = (excluded.cron, excluded.time_zone)
                           then old.next_at else excluded.next_at end,
            planned = old.planned
                and (old.cron, old.time_zone) = (excluded.cron, excluded.time_zone)
        where (old.cron, old.time_zone, old.payload::jsonb)
            <> (excluded.cron, excluded.time_zone, excluded.payload::jsonb);
    end loop;
end $$;

-- The tables whose workspace policy would not hold for a role that can reach them.
create function pgdrain.bypassed_tables(role_name text) returns text[]
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
begin
    return array(
        select distinct class.oid::regclass::text
        from pg_policy as policy
        join pg_class as class on class.oid = policy.polrelid
        join pg_roles as role on role.rolname = role_name
        where (
            role.rolsuper or role.rolbypassrls or not class.relrowsecurity
            or pg_has_role(role.oid, class.relowner, 'usage') and not class.relforcerowsecurity
        ) and (
            has_any_column_privilege(role.oid, class.oid, 'select, insert, update')
            or has_table_privilege(role.oid, class.oid, 'delete')
        ) and concat(
            pg_get_expr(policy.polqual, class.oid), pg_get_expr(policy.polwithcheck, class.oid),
            -- Policies often read the setting through a function of their own.
            (select string_agg(concat(proc.prosrc, pg_get_function_sqlbody(proc.oid)), '')
             from pg_depend as link join pg_proc as proc on proc.oid = link.refobjid
             where link.classid = 'pg_policy'::regclass and link.objid = policy.oid
               and link.refclassid = 'pg_proc'::regclass)
        ) ilike '%app.workspace\_ids%'
        order by 1
    );
end $$;

-- What a worker must know before it runs anything. `kinds` maps its names to their fingerprints.
create function pgdrain.greet(service_fingerprint text, kinds jsonb, handler_role text) returns json
language plpgsql
set search_path = pg_catalog, pg_temp
set jit = off
as $$
declare
    stored json[] := array(
        select json_build_object(
            'id', id, 'name', name, 'policy', policy, 'current', fingerprint = kinds ->> name)
        from pgdrain.kind where kinds ? name
    );
    role_name text := coalesce(handler_role, current_user);
begin
    -- Code that needs no registration today must not pass for new code once it is superseded.
    insert into pgdrain.declaration
    select service_fingerprint
    where kinds = (select jsonb_object_agg(name, fingerprint) from pgdrain.kind where kinds ? name)
    on conflict do nothing;

    return json_build_object(
        'kinds', stored,
        'seen', exists (select from pgdrain.declaration where fingerprint = service_fingerprint),
        'pid', pg_backend_pid(),
        'role', role_name,
        'role_usable', exists (
            select from pg_roles where rolname = role_name and pg_has_role(session_user, oid,
                case when current_setting('server_version_num')::integer < 160000
                     then 'member' else 'set' end)),
        'bypassed', pgdrain.bypassed_tables(role_name)
    );
end $$;
