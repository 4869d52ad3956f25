PRAGMA user_version = 1;
CREATE TABLE usage (
    day TEXT NOT NULL, key_id TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL,
    requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL, images INTEGER NOT NULL, PRIMARY KEY (day, key, model, key_id)
) WITHOUT ROWID;
CREATE TABLE journals (
    id TEXT PRIMARY KEY, last_batch INTEGER NOT NULL, written REAL NOT NULL, is_open INTEGER NOT NULL
) WITHOUT ROWID;
INSERT INTO usage VALUES ('2026-12-31', '1111', '猫', 'm', 3, 30, 15, 12, 6);
INSERT INTO usage VALUES ('2026-12-31', '2222', '猫', 'm', 1, 10, 5, 4, 2);
INSERT INTO journals VALUES ('abc', 7, 1798751950.5, 1);
