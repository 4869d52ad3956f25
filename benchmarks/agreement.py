"""How often a model picks the token that it picks under `--dtype float32`, given the same answer so far.

    python -m benchmarks.agreement FOLDER [default] [int8] [int4] [--answers FILE]

The 20 pictures are scikit-image's photographs and scanned pages. None had a part in choosing how weights are
rounded, and `int4` is calibrated on text alone.
"""

import argparse
import json
from pathlib import Path

from PIL import Image
from skimage import data

from tests.support.local import LocalModel, request, says
from tests.support.photos import encoded
from vlplat.protocol.chat import Token

PHOTOGRAPHS = (
    "astronaut brick camera cell chelsea clock coffee coins grass gravel hubble_deep_field "
    "immunohistochemistry microaneurysms moon retina rocket"
)
LENGTH, IMAGE_TOKENS = 48, 192
KINDS = {"default": {}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}


def chats():
    left, right, _ = data.stereo_motorcycle()
    questions = {
        "Describe this image in detail.": [
            *(getattr(data, name)() for name in PHOTOGRAPHS.split()),
            left,
            right,
        ],
        "Transcribe the text on this page.": [data.page(), data.text()],
    }
    return [says(encoded(Image.fromarray(p)), question) for question, own in questions.items() for p in own]


def agreeing(model, chat, answer):
    """A request resumes from each beginning of the answer. The first fills the cache for the rest."""
    forced = [
        request(
            chat,
            max_image_tokens=IMAGE_TOKENS,
            generated=tuple(map(Token, answer[:count])),
            max_tokens=count + 1,
        )
        for count in range(len(answer))
    ]
    results = [*model.together(forced[-1]), *model.together(*forced[-2::-1])]
    return sum(result.ids[-1] == token for result, token in zip(results, reversed(answer), strict=True))


def exact_answers(folder, questions, file):
    asked = [str(folder.resolve()), LENGTH, IMAGE_TOKENS, len(questions)]
    if file and file.exists() and (saved := json.loads(file.read_text()))["asked"] == asked:
        return saved["answers"]
    with LocalModel(folder, dtype="float32") as model:
        fields = {"max_image_tokens": IMAGE_TOKENS, "max_tokens": LENGTH, "ignore_eos": False}
        answers = [result.ids for result in model.together(*(request(chat, **fields) for chat in questions))]
    if file:
        file.write_text(json.dumps({"asked": asked, "answers": answers}))
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--answers", type=Path, help="Keep float32's answers in this file, for later runs.")
    arguments, questions = parser.parse_args(), chats()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(KINDS)}")
    answers = exact_answers(arguments.folder, questions, arguments.answers)
    total = sum(map(len, answers))
    for kind in arguments.kinds:
        with LocalModel(arguments.folder, dtype="auto", **KINDS[kind]) as model:
            same = sum(agreeing(model, *pair) for pair in zip(questions, answers, strict=True))
        print(
            f"{kind}: {same} of {total} positions ({same / total:.1%}), over {len(questions)} pictures",
            flush=True,
        )


if __name__ == "__main__":
    main()
