import json
import logging
import os
import sys

from demur.service.runtime.logs import BackgroundHandler, JsonFormatter, TextFormatter, request_id

NAME = 'cat"\n{"level": "error"}\x1b[2J é'


def record(message, *arguments, **attributes):
    return logging.makeLogRecord(
        {"msg": message, "args": arguments, "levelname": "INFO", **attributes}
    )


def test_a_name_stays_text_on_one_line():
    event = record("Serving %s", NAME, fields={"class": NAME})
    as_json, as_text = JsonFormatter().format(event), TextFormatter().format(event)
    assert json.loads(as_json)["class"] == NAME
    assert as_json.isprintable()
    assert as_text.isprintable()
    assert "\\x1b[2J é" in as_text


def test_an_error_carries_its_request_id_and_traceback():
    token = request_id.set("abc")
    try:
        raise ValueError("boom")
    except ValueError:
        event = json.loads(JsonFormatter().format(record("failed", exc_info=sys.exc_info())))
    finally:
        request_id.reset(token)
    assert event["request_id"] == "abc"
    assert event["traceback"].endswith("ValueError: boom")


def test_a_log_that_nobody_reads_blocks_nothing_and_keeps_its_newest_lines():
    reading, writing = os.pipe()
    handler = BackgroundHandler(writing)
    for number in range(30_000):
        handler.emit(record("%0100d", number))
    numbers = []
    with os.fdopen(reading) as pipe:
        while numbers[-1:] != [29_999]:
            numbers.append(int(pipe.readline()))
    handler.close()
    os.close(writing)
    assert numbers == sorted(numbers)
    assert 10_000 <= len(numbers) < 30_000
