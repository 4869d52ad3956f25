"""The Playground loses no answer and no draft, and shows no error whose cause has passed."""

from playwright.sync_api import expect

from tests.dashboard.support import picture

ENDLESS = "Describe this picture in great detail, in ten paragraphs."


def test_regenerating_keeps_the_earlier_answer(chat):
    first = chat.ask("Digest this.")
    chat.field("System prompt").fill("Wait.")
    chat.button("Regenerate").click()
    expect(chat.answers).to_be_focused()
    chat.button("Stop").click()
    assert chat.answered(1) == first

    chat.field("System prompt").fill("")
    chat.button("Regenerate").click()
    expect(chat.answers).to_contain_text("2 / 2")
    chat.button("Earlier answer").click()
    assert chat.ask("And now?") == f"ann sees nothing after {first}"


def test_double_clicks_on_send_and_stop_do_one_thing_and_an_unanswered_message_returns(chat):
    chat.draft.fill(ENDLESS)
    chat.button("Send").dblclick(delay=50)
    expect(chat.page.locator(".answer.running")).to_contain_text("On. On. On.")
    chat.draft.fill("Wait.")
    chat.button("Stop").dblclick(delay=50)
    expect(chat.answers).to_contain_text("Stopped")
    expect(chat.draft).to_have_value("Wait.")

    chat.button("Send").click()
    chat.button("Stop").click()
    expect(chat.draft).to_have_value("Wait.")
    expect(chat.answers).to_have_count(1)
    chat.page.reload()
    assert chat.was_asked_to_stay
    for starter in ("Describe it", "Read the text"):
        chat.page.get_by_role("button", name=starter).click()
    expect(chat.draft).to_have_value("Wait.\nWrite out all the text in this document, as Markdown.")


def test_question_with_an_empty_answer_joins_the_next(chat):
    chat.attach(picture("red"))
    chat.button("Compare").click()
    chat.page.route("**/completions", lambda route: route.abort(), times=1)
    chat.ask("One.")
    bodies = []
    chat.page.on("request", lambda own: "completions" in own.url and bodies.append(own.post_data_json))
    chat.send("Two.")
    chat.answered(3)
    roles = sorted([message["role"] for message in body["messages"]] for body in bodies)
    assert roles == [["user"], ["user", "assistant", "user"]]
    expect(chat.answers.filter(has_text="sees red after nobody")).to_have_count(2)


def test_outage_blames_no_file_and_its_errors_go_with_it(chat):
    with chat.cut_off("v1/chat/*"):
        chat.pick(picture("red"))
        expect(chat.page.locator(".attachments")).to_contain_text("Not counted")
        chat.send("Hello.")
        expect(chat.draft).to_have_value("Hello.")
        expect(chat.alert).to_contain_text("does not answer")
    expect(chat.page.locator(".cost")).to_have_text("20 tokens")
    expect(chat.alert).to_have_count(0)
