"""A server with the scripted backend, and a browser tab as a user works it."""

import io
import shutil
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from tests.support import weightless
from tests.support.hardware import python_path
from tests.support.server import Site

MARKUP = "<img src=x onerror=alert(1)>"  # it can also be a model's name


def scripted_plugin(folder):
    weightless.install(folder)
    shutil.copy(Path(__file__).with_name("scripted.py"), folder)
    (info := folder / "scripted-1.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vlplat.backends]\nscripted = scripted:Scripted\n")
    return folder


@contextmanager
def scripted_site(home, **environment):
    with Site(home, **python_path(scripted_plugin(home / "plugin")), **environment) as site, site.serving():
        yield site


def launch(site, name, **options):
    site.launch(site.home / "plugin", name, backend="scripted", **options)


def picture(colour, size=(200, 100), name=None):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return {"name": name or f"{colour}.png", "mimeType": "image/png", "buffer": file.getvalue()}


class Tab:
    """`faults` has whatever a page must never do; `refusals`, the error replies that it was sent."""

    def __init__(self, page, url):
        self.page, self.url, self.faults, self.refusals = page, url, [], []
        self.was_asked_to_stay = False
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("dialog", self._on_alert)
        page.on("console", self._on_console)
        page.on("request", self._on_request)
        page.on(
            "response", lambda reply: reply.status < 400 or self.refusals.append((reply.url, reply.status))
        )
        self.draft = page.get_by_label("Message", exact=True)
        self.answers = page.locator(".answer")
        self.dialog = page.get_by_role("dialog")
        self.alert = page.get_by_role("alert")

    def open(self, name):
        self.page.goto(f"{self.url}/#/{name}")
        return self

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def card(self, name):
        return self.page.get_by_role("article", name=name, exact=True)

    def section(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def sign_in(self, key):
        self.field("API key").fill(key)
        self.page.keyboard.press("Enter")
        return self

    def fits_a_phone(self):
        """Whether nothing runs off the side of a narrow screen."""
        size = self.page.viewport_size
        self.page.set_viewport_size({"width": 340, "height": 640})
        parts = self.page.locator("main, .sidebar nav a, dialog, .listing .scrolls")
        fits = parts.evaluate_all("all => all.every(own => own.scrollWidth <= own.clientWidth)")
        self.page.set_viewport_size(size)
        return fits

    def start_launch(self, source, name, backend=None):
        self.button("Launch a model").click()
        if backend:  # first, or a plan for the default one would import torch
            self.field("Backend").select_option(backend)
        self.field("Model").fill(str(source))
        self.field("Name").fill(name)
        self.button("Launch").click()

    def pick(self, *files):
        self.page.locator("input[type=file]").set_input_files(list(files))

    def counted(self):
        self.page.locator(".cost").first.wait_for()

    def attach(self, *files):
        self.pick(*files)
        self.counted()

    def send(self, text):
        self.draft.fill(text)
        self.draft.press("Enter")

    def answered(self, count):
        """The text of the last of so many whole answers."""
        whole = self.page.locator(".answer.done")
        whole.nth(count - 1).wait_for()
        return "".join(whole.last.locator("> .markdown, > .code-block code").all_inner_texts())

    def ask(self, text):
        count = self.page.locator(".answer.done").count()
        self.send(text)
        return self.answered(count + 1)

    def copied(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    @contextmanager
    def cut_off(self, path):
        """The network fails for the requests to that path."""
        self.page.route(pattern := f"**/{path}", lambda route: route.abort())
        yield
        self.page.unroute(pattern)

    def sent(self, path, act):
        """The body of the request to that path that `act` leads to."""
        with self.page.expect_request(lambda own: path in own.url and own.method == "POST") as request:
            act()
        return request.value.post_data_json

    def _on_alert(self, dialog):
        if dialog.type == "beforeunload":
            self.was_asked_to_stay = True
            dialog.accept()
            return
        self.faults.append(f"A script ran: {dialog.message}")
        dialog.dismiss()

    def _on_console(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _on_request(self, request):
        if not request.url.removeprefix("blob:").startswith(f"{self.url}/"):
            self.faults.append(f"It asked for {request.url}")
