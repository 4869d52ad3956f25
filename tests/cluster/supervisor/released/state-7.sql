-- A database as format 7 wrote it. Never change this file.
PRAGMA user_version = 7;
BEGIN TRANSACTION;
CREATE TABLE drained_workers (name TEXT PRIMARY KEY);
INSERT INTO "drained_workers" VALUES('host-0');
CREATE TABLE events (
        id INTEGER PRIMARY KEY, model TEXT NOT NULL, exit_of TEXT UNIQUE, event TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,'猫','r','{"event_type": "ERROR", "event_ts": 1800000001.0, "event_content": "It crashed.", "replica_id": "r", "worker": "host-0", "exit": {"cause": "crash", "message": "It crashed.", "code": null, "signal": "SIGABRT", "out_of_memory": false, "stacks": "", "log": ""}}');
CREATE TABLE keys (
        name TEXT PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, role TEXT NOT NULL, created INTEGER NOT NULL,
        ends_with TEXT NOT NULL
    , limits TEXT NOT NULL DEFAULT '{}');
INSERT INTO "keys" VALUES('猫','7b89b6ecf1ce30e992c6732586e05d22ed84dd1e9927ec2ed2b141c51c92bc02','admin',9,'aaaa','{}');
INSERT INTO "keys" VALUES('limited','9475383e41fc7d28b47f971c7ac9e65d282d74fdf937fdaa7ad0f3b86d586e83','chat',10,'bbbb','{"rpm":6,"tpm":7000,"concurrency":8,"models":["猫"],"expires_at":1900000000}');
CREATE TABLE models (
        name TEXT PRIMARY KEY, launch_id TEXT NOT NULL, source TEXT NOT NULL, options TEXT NOT NULL,
        created INTEGER NOT NULL, wanted INTEGER NOT NULL, proven INTEGER NOT NULL, idle INTEGER NOT NULL
    , hub_commit TEXT, part_commits TEXT NOT NULL DEFAULT '{}', task TEXT, pending_update TEXT, update_error TEXT);
INSERT INTO "models" VALUES('猫','0123','acme/m','{"revision":"v2","lora":"acme/lora","processor":"acme/processor","task":"embed","backend":"remote-code","dtype":"float32","devices":"cuda:0","cpu_spill":true,"context":4096,"kv_cache":1073741824,"max_image_tokens":256,"max_queue":8,"idle_timeout":60.0,"chat_template":"{{ x }}","trust_remote_code":true,"pins":["timm"],"remote_python":"3.10"}',1800000000,3,2,1,'cccccccccccccccccccccccccccccccccccccccc','{"acme/lora": "dddddddddddddddddddddddddddddddddddddddd", "acme/processor": "eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee"}','embed',NULL,'It did not load.');
INSERT INTO "models" VALUES('defaults','4567','acme/m','{"gpu_fraction":0.9,"max_running":4,"speculate":"off","aliases":["acme/one","two"],"system":"Sois bref. 猫","temperature":0.0,"top_p":0.5,"top_k":3,"min_p":0.1,"repetition_penalty":1.1,"presence_penalty":-0.5,"frequency_penalty":0.5,"max_tokens":9,"min_pixels":100,"max_pixels":900,"fps":0.5,"nframes":4,"max_images":2,"max_videos":0}',1800000000,1,1,0,NULL,'{}','chat','{"target": ["defaults", "89ab", "acme/next", "{\"context\":512}", 1800000000, 2, 0, false, "ffffffffffffffffffffffffffffffffffffffff", "{}", null, null, null], "stop_first": true, "failure": "It crashed."}',NULL);
CREATE TABLE workers (name TEXT PRIMARY KEY);
INSERT INTO "workers" VALUES('host-0');
CREATE INDEX events_of_model ON events (model, id);
COMMIT;
