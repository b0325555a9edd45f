"""Reads and works a widget as a person would, without a browser."""

import contextlib
import threading
import time
from html.parser import HTMLParser

import ipywidgets

PATIENCE_SECONDS = 90


class Markup(HTMLParser):
    """The text, the elements and the table rows of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self._words, self._open = [], [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._open.append(tag)
        if tag == "tr" and "tbody" in self._open:
            self.rows.append([])
        if tag == "td" and "tbody" in self._open:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        if "style" not in self._open:
            self._words.append(data)
        if "td" in self._open and "tbody" in self._open:
            self.rows[-1][-1] = f"{self.rows[-1][-1]} {data}".strip()


@contextlib.contextmanager
def held(monkeypatch, owner, name):
    """Calls of that method wait until the block ends, as they would on a slow cloud."""
    release, method = threading.Event(), getattr(owner, name)

    def slow(*arguments, **options):
        release.wait(PATIENCE_SECONDS)
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, slow)
    try:
        yield
    finally:
        release.set()


def visible(widget):
    if "tk-hidden" not in widget._dom_classes:
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible(child)


class Screen:
    def __init__(self, widget, cloud):
        self.widget, self.cloud = widget, cloud

    def _all(self, kind):
        return [each for each in visible(self.widget) if isinstance(each, kind)]

    @property
    def html(self):
        return "".join(each.value for each in self._all(ipywidgets.HTML))

    @property
    def text(self):
        return Markup(self.html).text

    @property
    def code(self):
        """The Python that a form offers to copy."""
        pieces = []
        parser = HTMLParser()
        parser.handle_data = pieces.append
        parser.feed(self.html.partition("<pre>")[2].partition("</pre>")[0])
        return "".join(pieces)

    @property
    def rows(self):
        tables = (each.value for each in self._all(ipywidgets.HTML) if "tk-table" in each.value)
        return Markup(next(tables, "")).rows

    @property
    def names(self):
        return [row[0].split()[0] for row in self.rows]

    @property
    def buttons(self):
        return [each.description for each in self._all(ipywidgets.Button) if not each.disabled]

    @property
    def boxes(self):
        return [each.description for each in self._all(ipywidgets.Checkbox)]

    def control(self, label):
        """The one with that label, or else the one whose label starts so."""
        controls = [each for each in visible(self.widget) if getattr(each, "description", "")]
        exact = [each for each in controls if each.description == label]
        (found,) = exact or [each for each in controls if each.description.startswith(label)]
        return found

    def options(self, label):
        return [text for text, _ in self.control(label).options]

    def click(self, label):
        button = self.control(label)
        assert not button.disabled
        button.click()

    def set(self, label, value):
        self.control(label).value = value

    def until(self, condition):
        """Let time pass, on the emulator's clock too, until the condition holds."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.text
            if hasattr(self.cloud.clock, "advance"):
                self.cloud.clock.advance(0.5)
            time.sleep(0.02)

    def wait_for(self, text):
        self.until(lambda: text in self.text)

    def confirm(self, verb, name):
        self.click(verb.capitalize())
        self.set("Type its name", name)
        self.click(f"Confirm {verb}")
