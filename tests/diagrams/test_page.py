"""The HTML page, used in headless Chromium as a reader would use it."""

import os
import shutil

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import GALLERY, lines, needs_graphviz

pytestmark = needs_graphviz
X = np.random.default_rng(0).standard_normal((4, 8), np.float32)


@pytest.fixture(scope="module")
def browser():
    absent = (
        pytest.fail if os.environ.get("TINYGRAD_KO_TEST_BROWSER") == "required" else pytest.skip
    )
    try:
        from playwright.sync_api import sync_playwright
    except ModuleNotFoundError:
        absent("needs playwright, from the browser extra")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        absent("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of a drawing. Afterwards, nothing may have gone wrong or been fetched."""
    page, path = browser.new_page(), tmp_path / "그림.html"
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on(
        "request", lambda request: request.url != path.as_uri() and problems.append(request.url)
    )

    def visit(*args, in_jupyter=False, **options):
        drawn = tk.draw(*args, to=path, **options)
        if in_jupyter:
            path.write_text(drawn._repr_mimebundle_()["text/html"], "utf-8")
        page.goto(path.as_uri())
        frame = page.frame_locator("iframe") if in_jupyter else page
        frame.locator("#stage svg").wait_for()
        return frame

    yield visit
    page.close()
    assert problems == []


def visible(page):
    script = """texts => texts.filter(x => getComputedStyle(x).visibility === "visible")
                             .map(x => x.textContent.trim()).filter(Boolean)"""
    return page.locator("#stage text").evaluate_all(script)


def words(page, selector):
    return " ".join(page.locator(selector).inner_text().split())


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def branching(x, y, z):
    return x * y + x * z


class Block(nn.Module):
    def __init__(self):
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        return x + tk.tanh(self.inner(x))


class Net(nn.Module):
    def __init__(self):
        self.blocks, self.head = [Block() for _ in range(6)], nn.Linear(8, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def test_stepping_by_keys_buttons_and_slider(visit):
    page = visit(branching, 2.0, 3.0, 4.0)
    press(page, "ArrowRight", "ArrowRight")
    assert "6" in visible(page) and not {"8", "14", "7"} & set(visible(page))
    assert "x = 2; y = 3 → × → 6" in words(page, "#caption")
    page.locator("#slider").fill("6")
    assert "x 1 × z = 4 = 4" in words(page, "#caption") and "7" not in visible(page)
    button(page, "Next step").click()
    assert "4 + 3 = 7" in words(page, "#caption") and "7" in visible(page)
    assert page.locator(".current").count() == 1
    press(page, "Home")
    assert "6" not in visible(page)


@pytest.mark.parametrize("step", [0, 2])
def test_a_still_picture_of_a_step_shows_what_the_page_does(visit, step):
    page = visit(branching, 2.0, 3.0, 4.0, step=step)
    caption = page.locator("#caption :is(h2, th, td, p)").all_text_contents()
    still = lines(tk.draw(branching, 2.0, 3.0, 4.0, step=step))
    legend = ["value above the wire,", "gradient below"]
    assert sorted(visible(page) + [text for text in caption if text] + legend) == sorted(still)


def test_opening_a_module_and_a_folded_block_and_going_back(visit):
    page = visit(Net(), X)
    assert "weight" not in visible(page) and button(page, "← Back").is_disabled()
    button(page, "Open head").click()
    assert "weight" in visible(page) and words(page, "#trail") == "Nethead"
    assert "parameters 18 FLOPs 128 source test_page.py" in words(page, "#panel")
    button(page, "← Back").click()
    button(page, "Open ×6").click(position={"x": 25, "y": 20})
    page.select_option("#part", label="round 4 of 6")
    assert "blocks.3" in words(page, "#trail")
    page.locator("#trail button").first.click()
    assert "×6" in visible(page)


def test_searching_and_opening_by_keyboard_alone(visit):
    model = Net()
    page = visit(model, X)
    press(page, "/")
    page.keyboard.type("blocks.4.inner.bias")
    press(page, "Enter")
    model(X).sum().backward()
    gradient = model.blocks[4].inner.bias.grad.numpy()
    assert words(page, "#panel h2") == "bias" and "blocks.4" in words(page, "#trail")
    assert f"max {gradient.max():.3g}".replace("-", "−") in words(page, "#panel .Gradient")
    assert page.locator("#panel .Gradient .bars div").count() == 24
    press(page, "Backspace")
    assert words(page, "#panel h2") == "inner"
    press(page, "Enter")
    assert words(page, "#trail").endswith("inner")


def test_pan_zoom_and_the_dark_theme(visit):
    page = visit(*(GALLERY["shop"], 100, 2, 150, 3, 1.1))
    start = button(page, "tax").bounding_box()
    page.mouse.move(30, 200)
    page.mouse.down()
    page.mouse.move(80, 220, steps=3)
    page.mouse.up()
    assert button(page, "tax").bounding_box()["x"] == pytest.approx(start["x"] + 50, abs=1)
    press(page, "+")
    assert button(page, "tax").bounding_box()["width"] > 1.2 * start["width"]
    press(page, "0")
    assert button(page, "tax").bounding_box() == pytest.approx(start)
    page.emulate_media(color_scheme="dark")
    page.reload()
    page.locator("#stage svg").wait_for()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"


def test_switching_overlays(visit):
    page = visit(lambda x: tk.exp(x * 1e-6) * 1e3, 1.0)

    def fill():
        return button(page, "exp").locator(".shape").evaluate("x => getComputedStyle(x).fill")

    assert fill() == "rgb(255, 255, 255)"
    page.select_option("#overlay", "gradients")
    assert fill() == "rgb(148, 55, 6)" and "1e3" in words(page, "#scale")  # near the dark end
    page.select_option("#overlay", "backward")
    assert "∂output/∂x" in visible(page)
    page = visit(lambda x: tk.exp(x).sum(), X, overlay="fusion")
    assert fill() != "rgb(255, 255, 255)"
    page.select_option("#overlay", "none")
    assert fill() == "rgb(255, 255, 255)"


def test_a_failed_check_opens_at_the_guilty_op(visit):
    @tk.custom_op
    def double(x):
        return 2 * x

    double.vjp(lambda grad, out, x: -2 * grad)
    page = visit(tk.gradcheck(lambda x: tk.sin(double(x)).sum(), np.ones(2)))
    assert words(page, "#panel h2") == "double" and "blamed" in words(page, "#stage").split()
    assert "gradcheck failed" in words(page, "#notes")


def test_names_stay_text_also_inside_a_notebook(visit):
    name = '</script><img src=x>"$data" 가중치 &amp;'
    page = visit(tk.exp(tk.Tensor(1.0, requires_grad=True, name=name)), in_jupyter=True)
    button(page, name).click()
    page.locator("#search").fill("가중치")
    assert words(page, "#panel h2") == name and name in visible(page)
    assert name in words(page, "#found") and page.locator("img").count() == 0


def test_a_summary_opens_in_parts(visit):
    y = tk.Tensor(0.5, requires_grad=True)
    for number in range(2, 102):
        y = y + number if number % 7 in (0, 1, 3) else y * number
    page = visit(y, fold=False)
    press(page, "/")
    page.keyboard.type("× 51")
    press(page, "Enter")
    assert words(page, "#panel h2") == "× 51" and "ops from op" in words(page, "#trail")
