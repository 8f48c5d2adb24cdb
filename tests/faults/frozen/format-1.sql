PRAGMA page_size = 4096;
PRAGMA auto_vacuum = 2;
PRAGMA application_id = 1182289232;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE code (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    kind TEXT NOT NULL,                     -- function, initializer or definition
    name TEXT NOT NULL,
    parcel INTEGER NOT NULL,
    PRIMARY KEY (run, kind, name)
) WITHOUT ROWID;
INSERT INTO "code" VALUES(1,'function','readlink',1);
INSERT INTO "code" VALUES(2,'function','alert',11);
INSERT INTO "code" VALUES(2,'function','all',9);
INSERT INTO "code" VALUES(2,'function','count',10);
INSERT INTO "code" VALUES(2,'function','names',7);
INSERT INTO "code" VALUES(2,'function','read',8);
INSERT INTO "code" VALUES(3,'function','readlink',20);
INSERT INTO "code" VALUES(4,'function','alert',31);
INSERT INTO "code" VALUES(4,'function','all',29);
INSERT INTO "code" VALUES(4,'function','count',30);
INSERT INTO "code" VALUES(4,'function','names',27);
INSERT INTO "code" VALUES(4,'function','read',28);
INSERT INTO "code" VALUES(5,'function','getoutput',40);
INSERT INTO "code" VALUES(6,'function','alert',49);
INSERT INTO "code" VALUES(6,'function','all',47);
INSERT INTO "code" VALUES(6,'function','count',48);
INSERT INTO "code" VALUES(6,'function','names',45);
INSERT INTO "code" VALUES(6,'function','read',46);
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
INSERT INTO "failures" VALUES(1,7,2,1,0,0.0,NULL,'FileNotFoundError','[Errno 2] No such file or directory: ''c''','FileNotFoundError: [Errno 2] No such file or directory: ''c''
',23,2,1.79889005401011824606e+09,2.10844000321230851113e-04);
INSERT INTO "failures" VALUES(2,7,2,2,0,NULL,NULL,'FileNotFoundError','[Errno 2] No such file or directory: ''c''','FileNotFoundError: [Errno 2] No such file or directory: ''c''
',26,0,1.798890054011165142e+09,1.53647000843193382024e-04);
INSERT INTO "failures" VALUES(3,9,2,1,0,0.0,NULL,'FileNotFoundError','[Errno 2] No such file or directory: ''c''','FileNotFoundError: [Errno 2] No such file or directory: ''c''
',36,2,1.79889005401635718346e+09,1.8551699940871912986e-04);
INSERT INTO "failures" VALUES(4,9,2,2,0,NULL,NULL,'FileNotFoundError','[Errno 2] No such file or directory: ''c''','FileNotFoundError: [Errno 2] No such file or directory: ''c''
',38,1,1.79889005401714253433e+09,1.38879999212804250419e-04);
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
INSERT INTO "nodes" VALUES(1,1,'readlink',0,'{"name": "readlink", "kind": "map", "options": {"max_retries": 1, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": [], "condition": "on_success", "inputs": [], "max_children": null}',0,'completed',4,1,4,0,4,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(2,2,'names',0,'{"name": "names", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": [], "condition": "on_success", "inputs": [], "max_children": null}',0,'completed',1,1,1,0,1,NULL,4,'[]','[]');
INSERT INTO "nodes" VALUES(3,2,'read',1,'{"name": "read", "kind": "fan_out", "options": {"max_retries": 1, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["names"], "condition": "on_success", "inputs": [], "max_children": 10000}',0,'completed',4,1,4,0,4,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(4,2,'all',2,'{"name": "all", "kind": "fan_in", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["read"], "condition": "on_success", "inputs": ["read"], "max_children": null}',0,'completed',1,1,1,0,1,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(5,2,'count',3,'{"name": "count", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["all"], "condition": "on_success", "inputs": ["all"], "max_children": null}',0,'completed',1,1,1,0,1,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(6,2,'alert',4,'{"name": "alert", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["read"], "condition": "on_failure", "inputs": [], "max_children": null}',0,'skipped',0,0,0,0,0,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(7,3,'readlink',0,'{"name": "readlink", "kind": "map", "options": {"max_retries": 1, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": [], "condition": "on_success", "inputs": [], "max_children": null}',0,'failed',4,1,3,1,5,'["FileNotFoundError", "[Errno 2] No such file or directory: ''c''", ""]',NULL,'[]','[]');
INSERT INTO "nodes" VALUES(8,4,'names',0,'{"name": "names", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": [], "condition": "on_success", "inputs": [], "max_children": null}',0,'completed',1,1,1,0,1,NULL,4,'[]','[]');
INSERT INTO "nodes" VALUES(9,4,'read',1,'{"name": "read", "kind": "fan_out", "options": {"max_retries": 1, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["names"], "condition": "on_success", "inputs": [], "max_children": 10000}',0,'failed',4,1,3,1,5,'["FileNotFoundError", "[Errno 2] No such file or directory: ''c''", ""]',NULL,'[]','[]');
INSERT INTO "nodes" VALUES(10,4,'all',2,'{"name": "all", "kind": "fan_in", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["read"], "condition": "on_success", "inputs": ["read"], "max_children": null}',0,'skipped',0,0,0,0,0,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(11,4,'count',3,'{"name": "count", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["all"], "condition": "on_success", "inputs": ["all"], "max_children": null}',0,'skipped',0,0,0,0,0,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(12,4,'alert',4,'{"name": "alert", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["read"], "condition": "on_failure", "inputs": [], "max_children": null}',0,'completed',1,1,1,0,1,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(13,5,'getoutput',0,'{"name": "getoutput", "kind": "map", "options": {"max_retries": 1, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": [], "condition": "on_success", "inputs": [], "max_children": null}',0,'running',4,1,3,0,3,NULL,NULL,'[]','[[2, 3]]');
INSERT INTO "nodes" VALUES(14,6,'names',0,'{"name": "names", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": [], "condition": "on_success", "inputs": [], "max_children": null}',0,'completed',1,1,1,0,1,NULL,4,'[]','[]');
INSERT INTO "nodes" VALUES(15,6,'read',1,'{"name": "read", "kind": "fan_out", "options": {"max_retries": 1, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["names"], "condition": "on_success", "inputs": [], "max_children": 10000}',0,'running',4,1,3,0,3,NULL,NULL,'[]','[[2, 3]]');
INSERT INTO "nodes" VALUES(16,6,'all',2,'{"name": "all", "kind": "fan_in", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["read"], "condition": "on_success", "inputs": ["read"], "max_children": null}',0,'pending',0,0,0,0,0,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(17,6,'count',3,'{"name": "count", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["all"], "condition": "on_success", "inputs": ["all"], "max_children": null}',0,'pending',0,0,0,0,0,NULL,NULL,'[]','[]');
INSERT INTO "nodes" VALUES(18,6,'alert',4,'{"name": "alert", "kind": "step", "options": {"max_retries": 0, "retry_delay": 0.0, "task_timeout": null, "priority": 0, "queue": "default", "seed": null}, "after": ["read"], "condition": "on_failure", "inputs": [], "max_children": null}',0,'pending',0,0,0,0,0,NULL,NULL,'[]','[]');
CREATE TABLE parcels (
    key INTEGER PRIMARY KEY AUTOINCREMENT,  -- rises with time, which keeps snapshots frozen
    blob TEXT,                              -- the name of a blob, or of a pack
    offset INTEGER,                         -- this and size: where in a pack the data lies
    size INTEGER,
    data BLOB                               -- NULL if it is in a pack
);
INSERT INTO "parcels" VALUES(1,NULL,NULL,NULL,X'80059519000000000000005D948C05706F736978948C08726561646C696E6B949394612E');
INSERT INTO "parcels" VALUES(2,NULL,NULL,NULL,X'80059515000000000000005D94288C0161948C0162948C0163948C016494652E');
INSERT INTO "parcels" VALUES(3,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206194612E');
INSERT INTO "parcels" VALUES(4,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206494612E');
INSERT INTO "parcels" VALUES(5,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206394612E');
INSERT INTO "parcels" VALUES(6,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206294612E');
INSERT INTO "parcels" VALUES(7,NULL,NULL,NULL,X'80059532000000000000005D948C086275696C74696E73948C046C6973749493945D94288C0161948C0162948C0163948C0164946585947D948794612E');
INSERT INTO "parcels" VALUES(8,NULL,NULL,NULL,X'80059519000000000000005D948C05706F736978948C08726561646C696E6B949394612E');
INSERT INTO "parcels" VALUES(9,NULL,NULL,NULL,X'8005954B000000000000005D948C086275696C74696E73948C057475706C659493948C10666C657869715F6D702E73746F726564948C09726573756C745F6F669493948C0472656164948594529485947D948794612E');
INSERT INTO "parcels" VALUES(10,NULL,NULL,NULL,X'80059548000000000000005D948C086275696C74696E73948C036C656E9493948C10666C657869715F6D702E73746F726564948C09726573756C745F6F669493948C03616C6C948594529485947D948794612E');
INSERT INTO "parcels" VALUES(11,NULL,NULL,NULL,X'80059525000000000000005D948C086275696C74696E73948C037374729493948C05616C6572749485947D948794612E');
INSERT INTO "parcels" VALUES(12,NULL,NULL,NULL,X'80059515000000000000005D94288C0161948C0162948C0163948C016494652E');
INSERT INTO "parcels" VALUES(13,NULL,NULL,NULL,X'80059518000000000000005D945D94288C0161948C0162948C0163948C01649465612E');
INSERT INTO "parcels" VALUES(14,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206194612E');
INSERT INTO "parcels" VALUES(15,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206394612E');
INSERT INTO "parcels" VALUES(16,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206494612E');
INSERT INTO "parcels" VALUES(17,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206294612E');
INSERT INTO "parcels" VALUES(18,NULL,NULL,NULL,X'80059527000000000000005D94288C056F6C642061948C056F6C642062948C056F6C642063948C056F6C642064947494612E');
INSERT INTO "parcels" VALUES(19,NULL,NULL,NULL,X'80059506000000000000005D944B04612E');
INSERT INTO "parcels" VALUES(20,NULL,NULL,NULL,X'80059519000000000000005D948C05706F736978948C08726561646C696E6B949394612E');
INSERT INTO "parcels" VALUES(21,NULL,NULL,NULL,X'80059515000000000000005D94288C0161948C0162948C0163948C016494652E');
INSERT INTO "parcels" VALUES(22,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206294612E');
INSERT INTO "parcels" VALUES(23,NULL,NULL,NULL,X'8005954E000000000000005D948C086275696C74696E73948C1146696C654E6F74466F756E644572726F729493944B028C194E6F20737563682066696C65206F72206469726563746F7279948C016394879452947D9462612E');
INSERT INTO "parcels" VALUES(24,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206194612E');
INSERT INTO "parcels" VALUES(25,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206494612E');
INSERT INTO "parcels" VALUES(26,NULL,NULL,NULL,X'8005954E000000000000005D948C086275696C74696E73948C1146696C654E6F74466F756E644572726F729493944B028C194E6F20737563682066696C65206F72206469726563746F7279948C016394879452947D9462612E');
INSERT INTO "parcels" VALUES(27,NULL,NULL,NULL,X'80059532000000000000005D948C086275696C74696E73948C046C6973749493945D94288C0161948C0162948C0163948C0164946585947D948794612E');
INSERT INTO "parcels" VALUES(28,NULL,NULL,NULL,X'80059519000000000000005D948C05706F736978948C08726561646C696E6B949394612E');
INSERT INTO "parcels" VALUES(29,NULL,NULL,NULL,X'8005954B000000000000005D948C086275696C74696E73948C057475706C659493948C10666C657869715F6D702E73746F726564948C09726573756C745F6F669493948C0472656164948594529485947D948794612E');
INSERT INTO "parcels" VALUES(30,NULL,NULL,NULL,X'80059548000000000000005D948C086275696C74696E73948C036C656E9493948C10666C657869715F6D702E73746F726564948C09726573756C745F6F669493948C03616C6C948594529485947D948794612E');
INSERT INTO "parcels" VALUES(31,NULL,NULL,NULL,X'80059525000000000000005D948C086275696C74696E73948C037374729493948C05616C6572749485947D948794612E');
INSERT INTO "parcels" VALUES(32,NULL,NULL,NULL,X'80059515000000000000005D94288C0161948C0162948C0163948C016494652E');
INSERT INTO "parcels" VALUES(33,NULL,NULL,NULL,X'80059518000000000000005D945D94288C0161948C0162948C0163948C01649465612E');
INSERT INTO "parcels" VALUES(34,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206194612E');
INSERT INTO "parcels" VALUES(35,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206294612E');
INSERT INTO "parcels" VALUES(36,NULL,NULL,NULL,X'8005954E000000000000005D948C086275696C74696E73948C1146696C654E6F74466F756E644572726F729493944B028C194E6F20737563682066696C65206F72206469726563746F7279948C016394879452947D9462612E');
INSERT INTO "parcels" VALUES(37,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206494612E');
INSERT INTO "parcels" VALUES(38,NULL,NULL,NULL,X'8005954E000000000000005D948C086275696C74696E73948C1146696C654E6F74466F756E644572726F729493944B028C194E6F20737563682066696C65206F72206469726563746F7279948C016394879452947D9462612E');
INSERT INTO "parcels" VALUES(39,NULL,NULL,NULL,X'8005950C000000000000005D948C05616C65727494612E');
INSERT INTO "parcels" VALUES(40,NULL,NULL,NULL,X'8005951F000000000000005D948C0A73756270726F63657373948C096765746F7574707574949394612E');
INSERT INTO "parcels" VALUES(41,NULL,NULL,NULL,X'80059535000000000000005D94288C0963617420612E747874948C0963617420622E747874948C0963617420632E747874948C0963617420642E74787494652E');
INSERT INTO "parcels" VALUES(42,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206294612E');
INSERT INTO "parcels" VALUES(43,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206494612E');
INSERT INTO "parcels" VALUES(44,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206194612E');
INSERT INTO "parcels" VALUES(45,NULL,NULL,NULL,X'80059552000000000000005D948C086275696C74696E73948C046C6973749493945D94288C0963617420612E747874948C0963617420622E747874948C0963617420632E747874948C0963617420642E747874946585947D948794612E');
INSERT INTO "parcels" VALUES(46,NULL,NULL,NULL,X'8005951F000000000000005D948C0A73756270726F63657373948C096765746F7574707574949394612E');
INSERT INTO "parcels" VALUES(47,NULL,NULL,NULL,X'8005954B000000000000005D948C086275696C74696E73948C057475706C659493948C10666C657869715F6D702E73746F726564948C09726573756C745F6F669493948C0472656164948594529485947D948794612E');
INSERT INTO "parcels" VALUES(48,NULL,NULL,NULL,X'80059548000000000000005D948C086275696C74696E73948C036C656E9493948C10666C657869715F6D702E73746F726564948C09726573756C745F6F669493948C03616C6C948594529485947D948794612E');
INSERT INTO "parcels" VALUES(49,NULL,NULL,NULL,X'80059525000000000000005D948C086275696C74696E73948C037374729493948C05616C6572749485947D948794612E');
INSERT INTO "parcels" VALUES(50,NULL,NULL,NULL,X'80059535000000000000005D94288C0963617420612E747874948C0963617420622E747874948C0963617420632E747874948C0963617420642E74787494652E');
INSERT INTO "parcels" VALUES(51,NULL,NULL,NULL,X'80059538000000000000005D945D94288C0963617420612E747874948C0963617420622E747874948C0963617420632E747874948C0963617420642E7478749465612E');
INSERT INTO "parcels" VALUES(52,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206294612E');
INSERT INTO "parcels" VALUES(53,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206194612E');
INSERT INTO "parcels" VALUES(54,NULL,NULL,NULL,X'8005950C000000000000005D948C056F6C64206494612E');
CREATE TABLE recipes (
    run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    settings TEXT NOT NULL,                 -- JSON
    fingerprint TEXT NOT NULL               -- JSON
);
INSERT INTO "recipes" VALUES(1,'{"cwd":"<directory>","path":["<path>"]}','{"code:": {"the function": "fb6f78755cb5b36e80fbb09a"}, "arguments:": {"seed": "None", "map or starmap": "''map''"}}');
INSERT INTO "recipes" VALUES(2,'{"cwd":"<directory>","path":["<path>"]}','{"code:names": {"the function": "1c6bbdd2dfac44879a986950"}, "arguments:names": {"seed": "None", "its place in the graph": "[''step'', [], ''on_success'']", "its arguments": "3fd5cedeb4be2a3e2397737e"}, "code:read": {"the function": "fb6f78755cb5b36e80fbb09a"}, "arguments:read": {"seed": "None", "its place in the graph": "[''fan_out'', [''names''], ''on_success'']", "its arguments": "e907c877eace447a74e54dee"}, "code:all": {"the function": "954c7c6a2aac80b90e1496f5"}, "arguments:all": {"seed": "None", "its place in the graph": "[''fan_in'', [''read''], ''on_success'']", "its arguments": "33824925b2e4cdb59f006a61"}, "code:count": {"the function": "ca7d3a02419221622e9ba04c"}, "arguments:count": {"seed": "None", "its place in the graph": "[''step'', [''all''], ''on_success'']", "its arguments": "4f8741fe965a6055e1922ada"}, "code:alert": {"the function": "06082f3ccac70b2fac225920"}, "arguments:alert": {"seed": "None", "its place in the graph": "[''step'', [''read''], ''on_failure'']", "its arguments": "624cfa50b35b90099b9a6383"}}');
INSERT INTO "recipes" VALUES(3,'{"cwd":"<directory>","path":["<path>"]}','{"code:": {"the function": "fb6f78755cb5b36e80fbb09a"}, "arguments:": {"seed": "None", "map or starmap": "''map''"}}');
INSERT INTO "recipes" VALUES(4,'{"cwd":"<directory>","path":["<path>"]}','{"code:names": {"the function": "1c6bbdd2dfac44879a986950"}, "arguments:names": {"seed": "None", "its place in the graph": "[''step'', [], ''on_success'']", "its arguments": "3fd5cedeb4be2a3e2397737e"}, "code:read": {"the function": "fb6f78755cb5b36e80fbb09a"}, "arguments:read": {"seed": "None", "its place in the graph": "[''fan_out'', [''names''], ''on_success'']", "its arguments": "e907c877eace447a74e54dee"}, "code:all": {"the function": "954c7c6a2aac80b90e1496f5"}, "arguments:all": {"seed": "None", "its place in the graph": "[''fan_in'', [''read''], ''on_success'']", "its arguments": "33824925b2e4cdb59f006a61"}, "code:count": {"the function": "ca7d3a02419221622e9ba04c"}, "arguments:count": {"seed": "None", "its place in the graph": "[''step'', [''all''], ''on_success'']", "its arguments": "4f8741fe965a6055e1922ada"}, "code:alert": {"the function": "06082f3ccac70b2fac225920"}, "arguments:alert": {"seed": "None", "its place in the graph": "[''step'', [''read''], ''on_failure'']", "its arguments": "624cfa50b35b90099b9a6383"}}');
INSERT INTO "recipes" VALUES(5,'{"cwd":"<directory>","path":["<path>"]}','{"code:": {"the function": "167a86f04bd8bcfec798db8c"}, "arguments:": {"seed": "None", "map or starmap": "''map''"}}');
INSERT INTO "recipes" VALUES(6,'{"cwd":"<directory>","path":["<path>"]}','{"code:names": {"the function": "1c6bbdd2dfac44879a986950"}, "arguments:names": {"seed": "None", "its place in the graph": "[''step'', [], ''on_success'']", "its arguments": "42479003cfd22665e034e024"}, "code:read": {"the function": "167a86f04bd8bcfec798db8c"}, "arguments:read": {"seed": "None", "its place in the graph": "[''fan_out'', [''names''], ''on_success'']", "its arguments": "e907c877eace447a74e54dee"}, "code:all": {"the function": "954c7c6a2aac80b90e1496f5"}, "arguments:all": {"seed": "None", "its place in the graph": "[''fan_in'', [''read''], ''on_success'']", "its arguments": "33824925b2e4cdb59f006a61"}, "code:count": {"the function": "ca7d3a02419221622e9ba04c"}, "arguments:count": {"seed": "None", "its place in the graph": "[''step'', [''all''], ''on_success'']", "its arguments": "4f8741fe965a6055e1922ada"}, "code:alert": {"the function": "06082f3ccac70b2fac225920"}, "arguments:alert": {"seed": "None", "its place in the graph": "[''step'', [''read''], ''on_failure'']", "its arguments": "624cfa50b35b90099b9a6383"}}');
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
INSERT INTO "runs" VALUES(1,'map-completed','map','readlink','completed',0,0,18793,1.79889005389142775533e+09,1.79889005399588942524e+09,'662286425170e6e3f256',NULL,NULL);
INSERT INTO "runs" VALUES(2,'flow-completed','workflow','flow','completed',0,0,18793,1.79889005399938607223e+09,1.79889005400725650787e+09,'6622864246d295e9208a',NULL,NULL);
INSERT INTO "runs" VALUES(3,'map-failed','map','readlink','failed',0,0,18793,1.79889005400831580167e+09,1.79889005401143527032e+09,'66228642009545f37d9d',NULL,NULL);
INSERT INTO "runs" VALUES(4,'flow-failed','workflow','flow','failed',0,0,18793,1.79889005401325583451e+09,1.79889005401810383793e+09,'662286421acf43338e52',NULL,NULL);
INSERT INTO "runs" VALUES(5,'map-interrupted','map','getoutput','running',0,0,18793,1.79889005401914167407e+09,NULL,'66228642c7053933787a',NULL,NULL);
INSERT INTO "runs" VALUES(6,'flow-interrupted','workflow','flow','running',0,0,18793,1.79889005407153391839e+09,NULL,'662286424c93faeddd01',NULL,NULL);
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
INSERT INTO "spans" VALUES(1,0,0,4,0,2,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(1,1,0,1,0,3,NULL,0,1.79889005397257018088e+09,1.28410998513572849333e-04);
INSERT INTO "spans" VALUES(1,1,1,2,1,6,NULL,1,1.79889005399549269676e+09,1.83694000952527858316e-04);
INSERT INTO "spans" VALUES(1,1,2,3,2,5,NULL,2,1.79889005399361467368e+09,1.13673000669223256409e-04);
INSERT INTO "spans" VALUES(1,1,3,4,3,4,NULL,0,1.79889005397374582293e+09,9.63599995884578675031e-05);
INSERT INTO "spans" VALUES(2,1,0,1,0,13,NULL,0,1.79889005400144219399e+09,1.31326699920464307069e-03);
INSERT INTO "spans" VALUES(2,2,0,4,0,12,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(3,0,0,4,0,12,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(3,1,0,1,0,14,NULL,0,1.79889005400385713581e+09,1.03573998785577714443e-04);
INSERT INTO "spans" VALUES(3,1,1,2,1,17,NULL,1,1.79889005400506782534e+09,1.51021999045042321085e-04);
INSERT INTO "spans" VALUES(3,1,2,3,2,15,NULL,2,1.79889005400460648539e+09,1.31847000375273637473e-04);
INSERT INTO "spans" VALUES(3,1,3,4,3,16,NULL,0,1.79889005400477623936e+09,7.64629985496867448091e-05);
INSERT INTO "spans" VALUES(4,1,0,1,0,18,NULL,0,1.79889005400612449646e+09,2.46121000600396655499e-04);
INSERT INTO "spans" VALUES(5,1,0,1,0,19,NULL,0,1.79889005400697469714e+09,1.48858998727519065141e-04);
INSERT INTO "spans" VALUES(7,0,0,4,0,21,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(7,1,0,1,0,24,NULL,0,1.79889005401028895378e+09,1.07210998976370319724e-04);
INSERT INTO "spans" VALUES(7,1,1,2,1,22,NULL,1,1.79889005400987625126e+09,9.38560006034094840288e-05);
INSERT INTO "spans" VALUES(7,1,3,4,3,25,NULL,1,1.79889005401099181177e+09,8.22130004962673410773e-05);
INSERT INTO "spans" VALUES(8,1,0,1,0,33,NULL,0,1.79889005401472067829e+09,1.6851599866640754044e-04);
INSERT INTO "spans" VALUES(8,2,0,4,0,32,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(9,0,0,4,0,32,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(9,1,0,1,0,34,NULL,0,1.79889005401592850684e+09,8.56909991853172e-05);
INSERT INTO "spans" VALUES(9,1,1,2,1,35,NULL,1,1.79889005401599621778e+09,8.927799899538513273e-05);
INSERT INTO "spans" VALUES(9,1,3,4,3,37,NULL,0,1.79889005401713323595e+09,7.46300011087441816926e-05);
INSERT INTO "spans" VALUES(12,1,0,1,0,39,NULL,0,1.79889005401787686346e+09,1.02771999081596732139e-04);
INSERT INTO "spans" VALUES(13,0,0,4,0,41,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(13,1,0,1,0,44,NULL,0,1.79889005402450704576e+09,5.87606800036155618727e-03);
INSERT INTO "spans" VALUES(13,1,1,2,1,42,NULL,1,1.79889005402469968801e+09,2.32281700118619482964e-03);
INSERT INTO "spans" VALUES(13,1,3,4,3,43,NULL,1,1.79889005402767157559e+09,1.85494100151117891073e-03);
INSERT INTO "spans" VALUES(14,1,0,1,0,51,NULL,0,1.79889005407336354251e+09,1.75689001480350270867e-04);
INSERT INTO "spans" VALUES(14,2,0,4,0,50,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(15,0,0,4,0,50,NULL,NULL,NULL,NULL);
INSERT INTO "spans" VALUES(15,1,0,1,0,53,NULL,0,1.79889005407473874086e+09,2.58841499999107327312e-03);
INSERT INTO "spans" VALUES(15,1,1,2,1,52,NULL,1,1.79889005407466745379e+09,2.10028100082126911729e-03);
INSERT INTO "spans" VALUES(15,1,3,4,3,54,NULL,0,1.79889005407792901998e+09,1.79645200114464387297e-03);
CREATE TABLE store (token TEXT NOT NULL);
INSERT INTO "store" VALUES('66228642');
CREATE INDEX runs_to_serve ON runs (key)
    WHERE served AND state IN ('pending', 'running', 'interrupted');
CREATE INDEX runs_to_cancel ON runs (key) WHERE cancel_requested;
CREATE INDEX runs_unfinished ON runs (name) WHERE state <> 'completed';
CREATE INDEX parcels_with_blobs ON parcels (blob) WHERE blob IS NOT NULL;
CREATE INDEX spans_by_parcel ON spans (parcel);
CREATE INDEX failures_by_item ON failures (node, item);
CREATE TRIGGER drop_span_parcel AFTER DELETE ON spans
WHEN NOT EXISTS (SELECT 1 FROM spans WHERE parcel = old.parcel)
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;
CREATE TRIGGER drop_code_parcel AFTER DELETE ON code
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;
CREATE TRIGGER drop_failure_parcel AFTER DELETE ON failures
BEGIN DELETE FROM parcels WHERE key = old.parcel; END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',6);
INSERT INTO "sqlite_sequence" VALUES('parcels',54);
INSERT INTO "sqlite_sequence" VALUES('failures',4);
COMMIT;
