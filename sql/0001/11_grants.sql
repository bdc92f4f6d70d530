-- The inventory: all that the two roles may do. The worker role also has the app role's rows.
create view pgdrain.inventory (purpose, type, object, privilege, columns) as
select purpose, type, object, privilege, string_to_array(columns, ' ')
from (values
    ('app', 'schema', 'pgdrain', 'usage', null),
    ('app', 'table', 'version', 'select', null),
    ('app', 'table', 'kind', 'select',
        'id name fields scoped retry_limit debounce singleton key_fields'),
    ('app', 'table', 'job', 'select', 'id'),
    ('app', 'table', 'job', 'insert',
        'kind workspace payload priority retry_limit run_at due twin variant scheduled_for trace'),
    ('app', 'table', 'runtime_schedule', 'select',
        'kind key declared cron time_zone next_at planned'),
    ('app', 'table', 'runtime_schedule', 'insert delete', null),
    ('app', 'table', 'runtime_schedule', 'update',
        'cron time_zone workspace payload next_at planned'),
    ('app', 'function', 'variant add enqueue set_schedule remove_schedule', 'execute', null),

    ('worker', 'table', 'kind declaration', 'select insert', null),
    ('worker', 'table', 'kind', 'update', 'fingerprint fields scoped timeout retry_limit '
        'retry_delay retry_max_delay keep_completed debounce paused turn'),
    ('worker', 'table', 'job claim slot history dead_letter total declared_schedule',
        'select insert update delete', null),
    ('worker', 'table', 'runtime_schedule role inventory blueprint', 'select', null),
    ('worker', 'table', 'schedule pass', 'select update', null),
    ('worker', 'table', 'paused_workspace', 'select insert delete', null),
    ('worker', 'function',              -- in the order of the files
        'lanes next_due survey '
        'lock_kind parked heads keys admit merge park next_free wake '
        'backoff free_slots complete close complete_now discard settle '
        'pick pick_around take exchange '
        'begin_pass recover clean maintain fire record '
        'register bypassed_tables greet '
        'cancel redrive purge '
        'codes sample census causes stretches list_queued list_running list_finished list_dead '
        'count_stored '
        'layout', 'execute', null)
) as entry (purpose, type, objects, privileges, columns),
    unnest(string_to_array(objects, ' ')) as object,
    unnest(string_to_array(privileges, ' ')) as privilege;

-- Takes everything from PUBLIC and the roles, then grants the inventory. A role that is not named
-- is the one named last time.
create function pgdrain.apply_grants(app_role text, worker_role text) returns void
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    owner oid := (select relowner from pg_class where oid = 'pgdrain.job'::regclass);
    grantee text;
    entry record;
begin
    for grantee in
        select unnest(array[app_role, worker_role]) except select rolname::text from pg_roles
    loop
        continue when grantee is null;
        raise invalid_role_specification using message = format(
            'The role %s does not exist. Create it first: CREATE ROLE %1$s LOGIN PASSWORD ''...''.',
            quote_ident(grantee));
    end loop;

    for grantee in
        select 'public' union all
        select quote_ident(rolname) from pg_roles
        where oid <> owner
          and (rolname in (app_role, worker_role) or rolname in (select name from pgdrain.role))
    loop
        execute format('revoke all on schema pgdrain from %s', grantee);
        execute format('revoke all on all tables in schema pgdrain from %s', grantee);
        execute format('revoke all on all sequences in schema pgdrain from %s', grantee);
        execute format('revoke all on all functions in schema pgdrain from %s', grantee);
    end loop;

    insert into pgdrain.role
    select * from (values ('app', app_role), ('worker', worker_role)) as given (purpose, name)
    where name is not null
    on conflict (purpose) do update set name = excluded.name;

    for entry in
        select inventory.*, role.name from pgdrain.role
        join pg_roles on rolname = role.name and pg_roles.oid <> owner
        join pgdrain.inventory on inventory.purpose in (role.purpose, 'app')
    loop
        execute format(
            'grant %s %s on %s %s%I to %I', entry.privilege,
            '(' || array_to_string(entry.columns, ', ') || ')', entry.type,
            case when entry.type <> 'schema' then 'pgdrain.' end, entry.object, entry.name);
    end loop;
end $$;
