/** Each entry takes the records from the version of its index to the next. Never edit one that was released. */
export const MIGRATIONS: readonly string[] = [
  `
  create table meta (key text primary key, value text not null) strict;

  create table blobs (
    id text primary key,
    kind text not null,
    -- Null without a local file.
    local_bytes integer,
    synced integer not null default 0,
    -- These three describe the form that the repository or a registry has.
    digest text,
    size integer,
    origin text,
    stored integer not null default 0,
    held integer not null default 0,
    refs integer not null default 0,
    pins integer not null default 0,
    used_at integer not null
  ) strict;
  create index blobs_by_digest on blobs (digest) where digest is not null;
  create index blobs_unused on blobs (id) where refs = 0;
  create index blobs_spare on blobs (used_at) where stored and local_bytes is not null and pins = 0;

  -- A reference keeps a blob. One that pins also keeps it where it is, because something has it open.
  create table refs (
    owner text not null,
    blob text not null references blobs,
    pins integer not null,
    primary key (owner, blob)
  ) strict, without rowid;
  create index refs_by_blob on refs (blob);
  create trigger ref_added after insert on refs begin
    update blobs set refs = refs + 1, pins = pins + new.pins where id = new.blob;
  end;
  create trigger ref_removed after delete on refs begin
    update blobs set refs = refs - 1, pins = pins - old.pins, used_at = unixepoch() * 1000 where id = old.blob;
  end;

  create table snapshots (
    id text primary key,
    kind text not null,
    sandbox_id text,
    created_at integer not null,
    durability text not null,
    offered integer not null,
    recipe text,
    team text,
    details text,
    content text not null
  ) strict;
  create index snapshots_by_sandbox on snapshots (sandbox_id);
  create index snapshots_by_age on snapshots (kind, created_at, id);

  create table bindings (
    name text not null,
    bound_at integer not null,
    snapshot_id text not null references snapshots on delete cascade,
    published integer not null,
    primary key (name, bound_at, snapshot_id)
  ) strict, without rowid;
  create index bindings_by_snapshot on bindings (snapshot_id);

  create table builds (
    id text primary key,
    template text not null,
    status text not null,
    created_at integer not null,
    body text not null,
    log text
  ) strict;
  create index builds_by_template on builds (template, created_at);
  create index builds_by_age on builds (created_at);

  create table sandboxes (
    id text primary key,
    state text not null,
    started_at integer not null,
    ends_at integer not null,
    body text not null
  ) strict;
  create index sandboxes_by_age on sandboxes (started_at, id);
  create index sandboxes_by_deadline on sandboxes (state, ends_at);
  create index sandboxes_by_expiry on sandboxes (ends_at + (body ->> '$.settings.retentionMs')) where state = 'paused';

  create table machines (id text primary key, body text not null) strict;

  create table checkouts (volume_id text primary key, machine_id text, body text not null) strict;
  create index checkouts_by_machine on checkouts (machine_id);

  -- The volumes whose documents may name one of this server's sandboxes.
  create table tenancies (
    volume_id text not null,
    sandbox_id text not null,
    machine_id text not null,
    primary key (volume_id, sandbox_id)
  ) strict, without rowid;
  create index tenancies_by_sandbox on tenancies (sandbox_id);

  create table terms (
    term blob not null,
    started_at integer not null,
    sandbox_id text not null references sandboxes on delete cascade,
    primary key (term, started_at, sandbox_id)
  ) strict, without rowid;
  create index terms_by_sandbox on terms (sandbox_id);

  -- Objects that are yet to be deleted from the repository, in this order.
  create table removals (position integer primary key autoincrement, key text not null unique) strict;
  `,
  "alter table blobs add column chunks text;",
];
