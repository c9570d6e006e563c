"""Feeds a model's output to a reply parser, and reads the events that come out."""

import json

from server.frontend.events import TextDelta, ToolArgumentsDelta, ToolCallStarted


def parse(reply, pieces, *, streaming=False):
    parser, events = reply.parser(), []
    for piece in pieces:
        parser.push(piece)
        events += parser.take() if streaming else []
    parser.finish()
    return merged(events + parser.take())


def merged(events):
    result = []
    for event in events:
        if result and type(event) is type(result[-1]) and not isinstance(event, ToolCallStarted):
            result[-1].text += event.text
        else:
            result.append(event)
    return result


def text_of(events, kind=TextDelta):
    return "".join(event.text for event in events if isinstance(event, kind))


def calls_of(events):
    starts = [event for event in events if isinstance(event, ToolCallStarted)]
    arguments = [event for event in events if isinstance(event, ToolArgumentsDelta)]
    assert [each.index for each in starts] == [each.index for each in arguments]
    assert [each.index for each in starts] == list(range(len(starts)))
    return [(a.name, json.loads(b.text)) for a, b in zip(starts, arguments, strict=True)]
