"""How an answer's text is drawn: maths, its raw form, and a long stream."""

from playwright.sync_api import expect

WATCH = """() => {
  window.counts = { frames: 0, draws: 0 };
  const tick = () => requestAnimationFrame(() => tick(++counts.frames));
  tick();
  new MutationObserver(() => {
    if (!document.querySelector(".answer.running .markdown")) return;
    counts.draws += 1;
  }).observe(document.querySelector(".transcript"), { subtree: true, childList: true, characterData: true });
}"""
GROW = """async (text) => {
  const { GrowingText, lex } = await import("./dashboard/parts/blocks.js");
  const growing = new GrowingText();
  const differing = [...text].map((_, end) => text.slice(0, end + 1))
    .filter((start) => JSON.stringify(growing.lex(start)) !== JSON.stringify(lex(start)));
  return { differing, keepsTokens: growing.lex(text)[0] === growing.lex(`${text}more`)[0] };
}"""


def test_maths_is_drawn_and_the_raw_text_can_be_read(chat):
    text = (
        "2*3*4 is *not* \\(x^2\\) or $a_1$, for $5 and $10 \\[1\\]. \\(\\nonsense{\\)\n\n"
        "\\[\n\\frac{1}{2}\n=\n\\pmb{y} \\label{draft} \\ref{a}\n\\]"
    )
    assert "2*3*4 is not" in chat.ask(f"Say: {text}")
    answer = chat.answers.locator(".markdown")
    expect(answer).to_contain_text("for $5 and $10 [1]. \\(\\nonsense{\\)")
    for selector, content in {"msup": "x2", "msub": "a1", "[display=block] mfrac": "12", "em": "not"}.items():
        expect(answer.locator(selector)).to_have_text(content)
    expect(answer.locator("[id], [href]")).to_have_count(0)
    chat.button("Raw text").click()
    assert chat.answers.locator(".raw").text_content() == text


def test_fast_stream_is_drawn_once_a_frame_and_only_its_end_is_lexed_again(chat):
    chat.page.evaluate(WATCH)
    assert chat.ask("Flood.").endswith("1499 and more")
    expect(chat.answers.locator("strong")).to_have_count(1500)
    counts = chat.page.evaluate("counts")
    assert counts["draws"] <= counts["frames"]

    text = (
        "# A\r\n\r\nb\nc\n===\n\n1. d\n\n2. e\n\n   f\n\n```\ng\n\nh\n\ni\n```\n|j|k|\n|-|-|\n|1|2|\n\n"
        "> l\n\n\\[\nm\n\\]\n\n    n\n\n    o\n\n- p\n- q\n\nr"
    )
    assert chat.page.evaluate(GROW, text) == {"differing": [], "keepsTokens": True}
