import sqlite3
from contextlib import closing

from effectagent import run_sync
from effectagent.domain import Record, SessionInfo, StoreError
from effectagent.domain.log import Began
from effectagent.kernel import Interpreter, service
from effectagent.layers import store
from effectagent.services import Store

STORE = service(Store)
RECORD = Record("a", Began())
FILL = STORE.create(SessionInfo("s", "s")).bind(lambda _: STORE.append("s", [RECORD], 0, None))


def on(db, program, *layers):
    return run_sync(program, Interpreter(store(db), *layers))


def problem(db, program=FILL, *layers):
    error = on(db, program, *layers).failure()
    assert type(error) is StoreError and "\n" not in error.message
    return error.message


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()
