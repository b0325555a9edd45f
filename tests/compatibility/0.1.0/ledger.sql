BEGIN TRANSACTION;
CREATE TABLE guards (token TEXT PRIMARY KEY, owner TEXT NOT NULL, process TEXT NOT NULL);
CREATE TABLE resources (
        endpoint TEXT NOT NULL, project TEXT NOT NULL, uid TEXT NOT NULL,
        kind TEXT NOT NULL, zone TEXT NOT NULL, name TEXT NOT NULL,
        mode TEXT NOT NULL, process TEXT NOT NULL, written_at REAL NOT NULL,
        google_id TEXT NOT NULL, race TEXT, operation TEXT,
        doubt_until REAL NOT NULL, delete_after REAL NOT NULL, expires REAL,
        PRIMARY KEY (endpoint, project, kind, zone, name, uid));
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','6ae7f61071bf402f92af0d8979215ced','node','us-east5-a','node','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'3187415084619520265',NULL,'projects/emulated-project/locations/us-east5-a/operations/operation-1800000000000-3f5b096869d91f-3a3eae6e',0.0,0.0,1800007200.0);
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','90eada25d41d4412a18b0b6ff692892a','queued','us-east5-a','request','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'2027-01-15T08:00:00.000000Z',NULL,'projects/emulated-project/locations/us-east5-a/operations/operation-1800000000000-1e786fa496a408-358b0fe9',0.0,0.0,NULL);
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','5024cba48e17431598be239221eafe13','vm','us-east5-a','on-compute','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'7919754095652813730',NULL,'projects/emulated-project/zones/us-east5-a/operations/operation-1800000000000-6651728988000-06ef66f9-c9fbe1ff',0.0,0.0,1800010800.0);
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','034c44346fb24445a64ff7587836745d','slice','us-east5-a','slice','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'1225273010785020045',NULL,'projects/emulated-project/zones/us-east5-a/operations/operation-1800000000000-6651728988000-a7759fd9-028778d7',0.0,0.0,NULL);
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','d0785207f6724d1984fc7766bb67fe51','instance','us-east5-a','vm','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'8086828019205629040',NULL,'projects/emulated-project/zones/us-east5-a/operations/operation-1800000000000-6651728988000-e6535892-e5aa1762',0.0,0.0,NULL);
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','a551650387f242ea9ab9ab46a8ac0038','reservation','us-east5-a','held','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'6803638127204748373',NULL,'projects/emulated-project/zones/us-east5-a/operations/operation-1800000000000-6651728988000-ea94cac0-f7c7fd7d',0.0,0.0,NULL);
INSERT INTO "resources" VALUES('ENDPOINT','emulated-project','834c0a02018345e2bb92ef36535be8b7','pool','us-east5-a','train/pool','kept','6b103d309dc7fe2e-11980-70a19049129838',1800000000.0,'834c0a02018345e2bb92ef36535be8b7',NULL,'operation-1800000000000-2ea1f1e5-bc95-44e7-8719-7e37acf77e74',0.0,0.0,NULL);
COMMIT;
PRAGMA user_version = 1;
