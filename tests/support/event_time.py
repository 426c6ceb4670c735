"""A plain model of reduce_by_time, and a partitioned log that keeps its position."""

import math
from collections import defaultdict

import anyio

from aiodata import Dataset, Source


def model(events, *, size=None, step=None, gap=None, lateness=0, partitions=(None,)):
    """The windows and the late events. An event is a partition, a key, a time and a value."""
    newest, watermark = dict.fromkeys(partitions, -math.inf), -math.inf
    windows, sessions, late = defaultdict(list), defaultdict(list), []
    for event in events:
        partition, key, time, _ = event
        if gap is None:
            starts = range((time - size) // (step or size) + 1, time // (step or size) + 1)
            spans = [(n * (step or size), n * (step or size) + size) for n in starts]
            accepted = [span for span in spans if span[1] > watermark]
            for span in accepted:
                windows[key, *span].append(event)
            is_late = accepted != spans
        else:
            spans = (
                [span[:2] for span in split_at_gaps(sessions[key], gap)]
                if lateness < math.inf
                else []
            )
            is_inside = any(start <= time < end for start, end in spans)
            is_late = any(time < end <= watermark for _, end in spans)
            is_late |= time + gap <= watermark and not is_inside
            sessions[key] += (accepted := [] if is_late else [event])
        late += [event] * is_late
        if accepted:
            newest[partition] = max(newest[partition], time)
            watermark = max(watermark, min(newest.values()) - lateness)
    for key, own in sessions.items():
        windows |= {(key, start, end): each for start, end, each in split_at_gaps(own, gap)}
    return [(*place, [event[3] for event in windows[place]]) for place in sorted(windows)], late


def split_at_gaps(events, gap):
    sessions = []
    for event in sorted(events, key=lambda event: event[2]):
        if not sessions or event[2] >= sessions[-1][1]:
            sessions.append([event[2], None, []])
        sessions[-1][1] = event[2] + gap
        sessions[-1][2].append(event)
    return sessions


class Log(Source):
    """Gives each event at its moment, by the loop's clock. Then it ends, or stays quiet."""

    def __init__(self, events, moments, partitions, *, ends=True, page=7):
        self.events, self.moments, self.own = events, moments, partitions
        self.ends, self.page, self.at = ends, page, 0

    def partition(self, element):
        return element[0]

    def partitions(self):
        return self.own

    async def read(self):
        if self.at == len(self.events):
            return None if self.ends else await anyio.sleep_forever()
        await anyio.sleep_until(self.moments[self.at])
        start, now = self.at, anyio.current_time() + 1e-9
        self.at += sum(moment <= now for moment in self.moments[start : start + self.page])
        return self.events[start : self.at]

    def get_state(self):
        return self.at

    def set_state(self, state):
        self.at = state

    async def ack(self, elements):
        pass


def log(events, moments=None, partitions=(None,), **settings):
    moments = moments or [0] * len(events)
    return Dataset.from_source(lambda: Log(events, moments, partitions, **settings))


async def whole(ds, state=None):
    async with ds.open(resume=state) as it:
        return [element async for element in it]
