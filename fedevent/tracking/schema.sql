-- A state. `messages` has the columns of a `Timeline`; `tracks` and `events` are derived from it.
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE messages (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,
    block INTEGER NOT NULL,
    time REAL,
    day REAL,
    track INTEGER,
    event INTEGER,
    story INTEGER,
    confidence REAL,
    language TEXT,
    is_encoded INTEGER,
    is_batch INTEGER,
    run_key TEXT,
    name TEXT,
    corrected INTEGER,
    correction TEXT,
    label TEXT,
    chatter INTEGER,
    text_hash INTEGER,  -- of the normalized text, so reposts share it
    id TEXT,  -- JSON, as are hashtags, mentions, entities and other_columns
    user TEXT,
    text TEXT,
    hashtags TEXT,
    mentions TEXT,
    entities TEXT,
    other_columns TEXT
);
CREATE INDEX messages_by_event ON messages (event, time);
CREATE INDEX messages_by_track ON messages (track);
CREATE INDEX corrected_messages_by_track ON messages (track) WHERE corrected;
CREATE INDEX messages_by_time ON messages (time);
CREATE INDEX messages_by_block ON messages (block, day);
CREATE VIRTUAL TABLE message_words USING fts5(text, content='', columnsize=0);  -- by position

-- The events and tracks whose summaries are out of date. -1 is none.
CREATE TABLE changes (event INTEGER, track INTEGER, PRIMARY KEY (event, track)) WITHOUT ROWID;
CREATE TRIGGER on_insert AFTER INSERT ON messages BEGIN
    INSERT INTO changes VALUES (ifnull(new.event, -1), ifnull(new.track, -1)) ON CONFLICT DO NOTHING;
END;
CREATE TRIGGER on_delete AFTER DELETE ON messages BEGIN
    INSERT INTO changes VALUES (ifnull(old.event, -1), ifnull(old.track, -1)) ON CONFLICT DO NOTHING;
END;
CREATE TRIGGER on_update AFTER UPDATE ON messages BEGIN
    INSERT INTO changes
    VALUES (ifnull(old.event, -1), ifnull(old.track, -1)), (ifnull(new.event, -1), ifnull(new.track, -1))
    ON CONFLICT DO NOTHING;
END;

-- Each `vector` is float16, from the embedder whose fingerprint is in `settings`.
CREATE TABLE tracks (
    track INTEGER PRIMARY KEY,
    last_block INTEGER,
    sampled_size INTEGER NOT NULL DEFAULT 0,
    vector BLOB
);
CREATE INDEX tracks_by_block ON tracks (last_block);

CREATE TABLE events (
    event INTEGER PRIMARY KEY,
    story INTEGER,
    name TEXT,
    size INTEGER,
    start REAL,
    end REAL,
    sampled_size INTEGER NOT NULL DEFAULT 0,  -- `size` when the columns below were computed
    title TEXT,
    keywords TEXT,
    languages TEXT,
    confidence REAL,
    places TEXT,
    country TEXT,
    latitude REAL,
    longitude REAL
);

CREATE TABLE event_vectors (event INTEGER PRIMARY KEY, vector BLOB);  -- of its description

CREATE TABLE alerts (alert INTEGER PRIMARY KEY AUTOINCREMENT, event INTEGER, time REAL, content TEXT);
CREATE INDEX alerts_by_event ON alerts (event);

-- `previous_rows` are the results that an edit replaced, as JSON.
CREATE TABLE edits (edit INTEGER PRIMARY KEY, description TEXT, previous_rows TEXT);
