"""How a first token's time and memory grow with an image's pixels, beside its arithmetic.

    python -m benchmarks.image_scaling NAME [--widths 640 1280 2560]

NAME is `benchmarks.checkpoints qwen3-vl-2b`, launched on this machine and not yet sent an image. Each image
is half as high as it is wide. Memory is the replica's peak, over what it held before the first.
"""

import argparse
import io
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
from PIL import Image
from skimage import data

from benchmarks.checkpoints import WIDTHS
from benchmarks.memory import resident_bytes
from vlplat import Client


def operations(patches, tokens):
    """Two for each multiply-add in a matrix product. The head sees one token, and is left out."""
    vision, text = (WIDTHS["qwen3-vl-2b"][part] for part in ("vision_config", "text_config"))
    width, hidden = vision["hidden_size"], text["hidden_size"]
    block = 4 * width**2 + 2 * width * vision["intermediate_size"] + 2 * patches * width
    mergers = (1 + len(vision["deepstack_visual_indexes"])) * width * (4 * width + hidden)
    queries, keys = (text[f"num_{kind}_heads"] * text["head_dim"] for kind in ("attention", "key_value"))
    layer = hidden * (2 * queries + 2 * keys + 3 * text["intermediate_size"]) + tokens * queries
    return 2 * (patches * (vision["depth"] * block + mergers) + tokens * text["num_hidden_layers"] * layer)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--widths", type=int, nargs="+", default=[640, 1280, 2560])
    arguments, client = parser.parse_args(), Client()
    [replica] = httpx.get(f"{client.endpoint}/v1/models/{arguments.name}/replicas").json()
    process = psutil.Process(replica["pid"])
    idle = resident_bytes(process)
    for width in arguments.widths:
        file = io.BytesIO()
        Image.fromarray(data.page()).resize((width, width // 2)).save(file, "PNG")
        peak, start = idle, time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(client.chat, arguments.name, "Read.", images=[file.getvalue()], max_tokens=1)
            while wait([asked], 0.1).not_done:
                peak = max(peak, resident_bytes(process))
        seconds, tokens = time.perf_counter() - start, asked.result().usage.prompt_tokens
        work = operations(width * width // 2 // 16**2, tokens)
        print(
            f"{width} pixels wide, {tokens:,} tokens: {work / 1e12:.2f} TOP in {seconds:.1f} s, "
            f"{work / seconds / 1e9:.0f} GOP/s, {(peak - idle) / 2**20:,.0f} MiB more",
            flush=True,
        )


if __name__ == "__main__":
    main()
