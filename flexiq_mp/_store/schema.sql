-- Format 2. docs/store.md explains it; a change here needs a migration.

-- One row. The names of this store's blob folders start with the token.
CREATE TABLE store (token TEXT NOT NULL);
INSERT INTO store VALUES (lower(hex(randomblob(4))));

CREATE TABLE runs (
    key INTEGER PRIMARY KEY AUTOINCREMENT,  -- also the byte that its owner locks, so never reused
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    served INTEGER NOT NULL,                -- 1 if `flexiq-mp worker` is to run it
    cancel_requested INTEGER NOT NULL DEFAULT 0,
    owner_pid INTEGER,                      -- the latest owner, for messages only
    created_at REAL NOT NULL,
    finished_at REAL,
    folder TEXT NOT NULL,                   -- where its blobs lie
    error TEXT,                             -- JSON
    summary TEXT                            -- JSON
);
CREATE INDEX runs_to_serve ON runs (key)
    WHERE served AND state IN ('pending', 'running', 'interrupted');
CREATE INDEX runs_to_cancel ON runs (key) WHERE cancel_requested;
CREATE INDEX runs_unfinished ON runs (name) WHERE state <> 'completed';

-- Apart from `runs`, whose rows are rewritten often.
CREATE TABLE recipes (
    run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    settings TEXT NOT NULL,                 -- JSON
    fingerprint TEXT NOT NULL               -- JSON
);

CREATE TABLE nodes (
    key INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    name TEXT NOT NULL,
    position INTEGER NOT NULL,
    plan TEXT NOT NULL,                     -- JSON
    round INTEGER NOT NULL DEFAULT 0,       -- how often it was retried or resumed
    state TEXT NOT NULL DEFAULT 'pending',
    total INTEGER NOT NULL DEFAULT 0,
    sealed INTEGER NOT NULL DEFAULT 0,
    completed INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    error TEXT,                             -- JSON
    parts,                                  -- a count, or the reason why there are none
    released TEXT NOT NULL DEFAULT '[]',    -- JSON ranges
    running TEXT NOT NULL DEFAULT '[]',     -- JSON ranges
    UNIQUE (run, name)
);

-- Since format 2, `size` is also set for a blob, and `checksum` is a CRC-32, or -1 once that has
-- failed. The last two columns are written here as the migration's ALTER TABLE writes them.
-- With `is_flat`, `data` has the offset of each child's values among the parcel's `value_blocks`.
CREATE TABLE parcels (
    key INTEGER PRIMARY KEY AUTOINCREMENT,  -- rises with time, which keeps snapshots frozen
    blob TEXT,                              -- the name of a blob, or of a pack
    offset INTEGER,                         -- this and size: where in a pack the data lies
    size INTEGER,
    data BLOB                               -- NULL if it is in a pack
, checksum INTEGER, is_flat INTEGER);
CREATE INDEX parcels_with_blobs ON parcels (blob) WHERE blob IS NOT NULL;

-- The values of the flattened children whose results are the parcel `owner`, numbered from 0.
CREATE TABLE value_blocks (
    owner INTEGER NOT NULL REFERENCES parcels ON DELETE CASCADE,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    parcel INTEGER NOT NULL UNIQUE,
    PRIMARY KEY (owner, start)
) WITHOUT ROWID;

-- The parcels of a reduce's results that hold one total, of the items `start` to `stop`.
CREATE TABLE total_parcels (
    parcel INTEGER PRIMARY KEY REFERENCES parcels ON DELETE CASCADE,
    node INTEGER NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL
);
CREATE INDEX total_parcels_by_node ON total_parcels (node, start);

CREATE TABLE code (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    kind TEXT NOT NULL,                     -- function, initializer or definition
    name TEXT NOT NULL,
    parcel INTEGER NOT NULL,
    PRIMARY KEY (run, kind, name)
) WITHOUT ROWID;

-- Format 2 has further roles: see `Role`.
CREATE TABLE spans (
    node INTEGER NOT NULL REFERENCES nodes ON DELETE CASCADE,
    role INTEGER NOT NULL,                  -- 0 items, 1 results, 2 parts
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    origin INTEGER NOT NULL,                -- the index of the parcel's first value
    parcel INTEGER NOT NULL,
    line INTEGER,
    worker INTEGER,
    started REAL,
    seconds REAL,
    PRIMARY KEY (node, role, start)
) WITHOUT ROWID;
CREATE INDEX spans_by_parcel ON spans (parcel);

CREATE TABLE failures (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    node INTEGER NOT NULL REFERENCES nodes ON DELETE CASCADE,
    item INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    crashed INTEGER NOT NULL,
    retry_at REAL,                          -- NULL on a dead letter
    cleared INTEGER,                        -- the round that gave the item fresh attempts
    type TEXT NOT NULL,
    message TEXT NOT NULL,
    traceback TEXT NOT NULL,
    parcel INTEGER,
    worker INTEGER,
    started REAL,
    seconds REAL
);
CREATE INDEX failures_by_item ON failures (node, item);

-- Items that an update set aside, with their results: the spans of roles 3 and 4 from `base` on.
CREATE TABLE generations (
    node INTEGER NOT NULL REFERENCES nodes ON DELETE CASCADE,
    base INTEGER NOT NULL,
    form TEXT NOT NULL,                     -- how a file's rows were read
    has_left INTEGER NOT NULL,              -- 1 once a whole input has been matched with it
    used_at REAL NOT NULL,
    PRIMARY KEY (node, base)
) WITHOUT ROWID;

-- The nodes whose items' random streams depend on their indices, other than through `seed`.
CREATE TABLE indexed_nodes (node INTEGER PRIMARY KEY REFERENCES nodes ON DELETE CASCADE);

-- The own files of a parcel's results, and whether their items wrote any.
CREATE TABLE file_notes (
    parcel INTEGER PRIMARY KEY REFERENCES parcels ON DELETE CASCADE,
    node INTEGER NOT NULL,
    notes BLOB NOT NULL                     -- JSON
);
CREATE INDEX file_notes_by_node ON file_notes (node);

CREATE TABLE shared_files (
    node INTEGER NOT NULL REFERENCES nodes ON DELETE CASCADE,
    path BLOB NOT NULL,
    listed INTEGER NOT NULL,
    size INTEGER NOT NULL,                  -- this and time: the stamp
    time INTEGER NOT NULL,
    cwd BLOB NOT NULL,
    PRIMARY KEY (node, path, listed)
) WITHOUT ROWID;

CREATE TABLE written_files (
    node INTEGER NOT NULL REFERENCES nodes ON DELETE CASCADE,
    path BLOB NOT NULL,
    kind INTEGER NOT NULL,                  -- 0 edit, 1 output, 2 moved folder, 3 unread folder
    session INTEGER NOT NULL,               -- for kinds 0 and 3, when the call or resume began
    size_before INTEGER NOT NULL,
    time_before INTEGER NOT NULL,
    size_after INTEGER NOT NULL,
    time_after INTEGER NOT NULL,
    noted_at INTEGER NOT NULL,
    PRIMARY KEY (node, path, session)
) WITHOUT ROWID;

CREATE TABLE folder_entries (
    node INTEGER NOT NULL REFERENCES nodes ON DELETE CASCADE,
    digest INTEGER NOT NULL,
    entries TEXT NOT NULL,                  -- JSON
    PRIMARY KEY (node, digest)
);

CREATE TRIGGER drop_span_parcel AFTER DELETE ON spans
WHEN NOT EXISTS (SELECT 1 FROM spans WHERE parcel = old.parcel)
AND NOT EXISTS (SELECT 1 FROM value_blocks WHERE parcel = old.parcel)
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;

CREATE TRIGGER drop_value_parcel AFTER DELETE ON value_blocks
WHEN NOT EXISTS (SELECT 1 FROM spans WHERE parcel = old.parcel)
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;

CREATE TRIGGER drop_code_parcel AFTER DELETE ON code
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;

CREATE TRIGGER drop_failure_parcel AFTER DELETE ON failures
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;
