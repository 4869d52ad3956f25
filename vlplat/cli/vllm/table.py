"""Every flag of vLLM's that is known, and what becomes of it. docs/reference/vllm.md is written from this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from vlplat.cli.vllm import values
from vlplat.cli.vllm.values import Meaning

# A switch takes nothing. An object comes as JSON or by dotted flags.
Takes = Literal["nothing", "value", "values", "object"]


@dataclass(frozen=True)
class VllmFlag:
    takes: Takes
    read: Callable[..., Meaning]
    outcome: Literal["honoured", "not needed", "refused"]
    about: str


def _honoured(
    name: str, read: Callable[..., Meaning], about: str, takes: Takes = "value"
) -> dict[str, VllmFlag]:
    return {name: VllmFlag(takes, read, "honoured", about)}


def _number(option: str) -> Callable[[str], Meaning]:
    return lambda text: Meaning({option: values.scalar(text)})


def _choice(advice: str, **options: dict[str, str]) -> Callable[[str], Meaning]:
    def read(text: str) -> Meaning:
        if text not in options:
            raise ValueError(advice)
        return Meaning(options[text]) if options[text] else values.not_needed("that is the default")

    return read


def _each(
    names: str, read: Callable[..., Meaning], outcome: Literal["not needed", "refused"], about: str
) -> dict[str, VllmFlag]:
    """A name that ends in = takes a value, and one that ends in =... takes several."""
    flags = {}
    for name, equals, more in (word.partition("=") for word in names.split()):
        flags[name] = VllmFlag("values" if more else "value" if equals else "nothing", read, outcome, about)
    return flags


def _not_needed(names: str, why: str) -> dict[str, VllmFlag]:
    return _each(names, lambda *_: values.not_needed(why), "not needed", why)


def _refused(names: str, advice: str, unless: tuple[str, ...] = ()) -> dict[str, VllmFlag]:
    """`unless` has the values that ask for nothing."""

    def read(*given: str) -> Meaning:
        if len(given) == 1 and given[0] in unless:
            return values.not_needed("that is the default")
        raise ValueError(advice)

    taken = f" It passes with {' or '.join(f'`{value}`' for value in unless)}." if unless else ""
    return _each(names, read, "refused", advice + taken)


_CLIENT_CERTIFICATES = "callers show API keys, and not certificates. Leave it out, or put a proxy in front."
_POOLING = "write --task embed or --task rerank in its place."

FLAGS: dict[str, VllmFlag] = {
    **_honoured("--served-model-name", values.names, "`--name`; further names are `--alias`", "values"),
    **_honoured("--max-model-len", values.context, "`--context`"),
    **_honoured("--tensor-parallel-size", _number("tp"), "`--tp`"),
    **_honoured("--data-parallel-size", values.replicas, "`--replicas`"),
    **_honoured("--gpu-memory-utilization", _number("gpu_fraction"), "`--gpu-fraction`"),
    **_honoured(
        "--kv-cache-memory-bytes",
        lambda text: Meaning({"kv_cache": values.whole_number(text)}),
        "`--kv-cache`, times `--tp`, since vLLM's is each GPU's",
    ),
    **_honoured("--max-num-seqs", _number("max_running"), "`--max-running`"),
    **_honoured("--dtype", values.dtype, "The same; `half` is `float16`, and `float` is `float32`"),
    **_honoured(
        "--device",
        _choice(
            "write --devices in its place, like cuda:0,cuda:1.", auto={}, cuda={}, cpu={"devices": "cpu"}
        ),
        "`--devices`",
    ),
    **_honoured(
        "--limit-mm-per-prompt", values.media_limits, "`--max-images` and `--max-videos`; no audio", "object"
    ),
    **_honoured(
        "--language-model-only",
        lambda: Meaning(
            {"max_images": 0, "max_videos": 0}, note="refuses media, and still loads the encoder."
        ),
        "`--max-images 0 --max-videos 0`. The encoder is still loaded.",
        "nothing",
    ),
    **_honoured(
        "--mm-processor-kwargs",
        values.processor_settings,
        "`--min-pixels`, `--max-pixels`, `--fps` and `--nframes` (`num_frames`); also Qwen's `size`",
        "object",
    ),
    **_honoured("--media-io-kwargs", values.media_settings, "A video's `--nframes` and `--fps`", "object"),
    **_honoured(
        "--override-generation-config",
        values.sampling,
        "`--temperature`, `--top-p` and the other defaults; `max_new_tokens` is `--max-tokens`",
        "object",
    ),
    **_honoured(
        "--generation-config", values.generation_config, "`vllm` sets the defaults that change no logit"
    ),
    **_honoured("--chat-template", values.chat_template, "The same, as a file"),
    **_honoured("--task", values.task, "The same; `generate` is `chat`, and `score` is `rerank`"),
    **_honoured(
        "--runner",
        _choice(_POOLING, auto={}, generate={"task": "chat"}),
        "`generate` is `--task chat`. For `pooling`, give `--task`.",
    ),
    **_honoured("--convert", _choice(_POOLING, auto={}, none={}, embed={"task": "embed"}), "`--task embed`"),
    **_honoured(
        "--model-impl",
        _choice("write --backend in its place.", auto={}, vllm={}, transformers={"backend": "transformers"}),
        "`--backend transformers`",
    ),
    **_honoured(
        "--api-key",
        values.api_keys,
        "Keys that may chat, for `serve MODEL`. `VLLM_API_KEY` is read too.",
        "values",
    ),
    **_honoured(
        "--allowed-local-media-path",
        lambda path: Meaning({"media_dir": [path]} if path else {}),
        "`--media-dir`",
    ),
    **_honoured("--ssl-certfile", lambda path: Meaning({"tls_cert": path}), "`--tls-cert`"),
    **_honoured("--ssl-keyfile", lambda path: Meaning({"tls_key": path}), "`--tls-key`"),
    **_not_needed("--enable-ssl-refresh", "a renewed certificate is always taken"),
    **_honoured("--allowed-origins", values.origins, "`--allow-origin`"),
    "--quantization": VllmFlag(
        "value",
        values.quantization,
        "not needed",
        "a checkpoint's own format is read from its files. One that vLLM may round to as it loads, such as "
        "`fp8`, is refused: give `--quantize`",
    ),
    **_not_needed(
        "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --enable-reasoning",
        "tool calls and thoughts are parsed as the model's template writes them",
    ),
    **_not_needed("--chat-template-content-format=", "the template is given the form that it reads"),
    **_not_needed(
        "--enable-prefix-caching --enable-chunked-prefill --enable-prompt-tokens-details "
        "--enable-request-id-headers --no-trust-remote-code",
        "that is the default",
    ),
    **_not_needed(
        "--max-num-batched-tokens= --block-size= --swap-space= --skip-mm-profiling --mm-processor-cache-gb= "
        "--mm-processor-cache-type= --mm-shm-cache-max-object-size-mb= --disable-mm-preprocessor-cache "
        "--mamba-cache-mode=",
        "the plan sizes steps and caches",
    ),
    **_not_needed(
        "--async-scheduling --no-async-scheduling --enforce-eager --no-enforce-eager --compilation-config= "
        "--optimization-level= --max-cudagraph-capture-size= --cudagraph-capture-sizes=... "
        "--max-seq-len-to-capture= --attention-backend= --mm-encoder-attn-backend= --disable-cascade-attn "
        "--no-enable-chunked-prefill --disable-chunked-mm-input --num-scheduler-steps= "
        "--guided-decoding-backend= --api-server-count=",
        "the engine has a scheduler and kernels of its own",
    ),
    **_not_needed(
        "--mm-encoder-tp-mode= --enable-expert-parallel --distributed-executor-backend= "
        "--disable-custom-all-reduce",
        "the plan decides how GPUs share a model",
    ),
    **_not_needed(
        "--disable-log-requests --no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log "
        "--uvicorn-log-level= --max-log-len=",
        "a request gets one line in the log, with no prompt",
    ),
    **_not_needed(
        "--enable-lora --max-lora-rank= --max-loras= --max-cpu-loras=",
        "--lora applies an adapter of any rank",
    ),
    **_refused("--no-enable-prefix-caching", "the prefix cache cannot be turned off. Leave it out."),
    **_refused(
        "--speculative-config=",
        "no draft model or MTP head is run, and drafts from a request's text need no flag. Leave it out.",
    ),
    **_refused("--kv-cache-dtype=", "the plan chooses the KV cache's type. Leave it out.", ("auto",)),
    **_refused(
        "--pipeline-parallel-size=",
        "leave it out. With --tp=1, a model that needs several GPUs is split by whole layers.",
        ("1",),
    ),
    **_refused("--cpu-offload-gb=", "write --cpu-spill in its place.", ("0",)),
    **_refused(
        "--nnodes= --node-rank= --master-addr= --master-port= --headless",
        "a replica runs on one machine. Leave it out; `vlplat worker` adds machines for more replicas.",
    ),
    **_refused(
        "--lora-modules=...",
        "a launch has one adapter. Write --lora and --name in its place, and launch each further one.",
    ),
    **_refused(
        "--tokenizer= --tokenizer-revision= --code-revision= --hf-config-path=",
        "a model's own files are used. Leave it out; --processor supplies any that are missing.",
    ),
    **_refused(
        "--tokenizer-mode= --config-format= --load-format=",
        "a checkpoint's files are read as transformers saves them. Leave it out.",
        ("auto", "hf", "safetensors"),
    ),
    **_refused(
        "--hf-overrides= --rope-scaling= --rope-theta= --pooler-config= --override-pooler-config= "
        "--disable-sliding-window",
        "a checkpoint's config is used as it is. Leave it out, or change a copy of the checkpoint.",
    ),
    **_refused(
        "--default-chat-template-kwargs=", "leave it out, and send chat_template_kwargs with each request."
    ),
    **_refused("--seed=", "leave it out, and send seed with each request."),
    **_refused("--max-logprobs=", "a request may ask for up to 20. Leave it out.", ("20",)),
    **_refused(
        "--logits-processors=...",
        "no processors are loaded. Leave it out; against repetition, send stop_on_loop with each request.",
    ),
    **_refused(
        "--video-pruning-rate=", "no video tokens are pruned. Leave it out; --fps takes fewer frames.", ("0",)
    ),
    **_refused("--enable-mm-embeds", "requests cannot carry embeddings. Leave it out."),
    **_refused(
        "--enable-log-requests --enable-log-outputs", "prompts and answers are never logged. Leave it out."
    ),
    **_refused("--download-dir=", "leave it out, and set HF_HUB_CACHE to that folder."),
    **_refused("--hf-token=", "leave it out, and set HF_TOKEN."),
    **_refused(
        "--allowed-media-domains=...",
        "URLs may name any public address, and no private one. Leave it out, and use a firewall.",
    ),
    **_refused("--ssl-ca-certs=", _CLIENT_CERTIFICATES),
    **_refused("--ssl-cert-reqs=", _CLIENT_CERTIFICATES, unless=("0",)),
    **_refused(
        "--root-path= --uds= --middleware=",
        "the server answers at the root of a TCP port. Leave it out, and put a proxy in front.",
    ),
}

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
}
# Errors about these of ours are put in the words that were typed.
SAME_VALUES = {
    "--max-model-len": "--context",
    "--tensor-parallel-size": "--tp",
    "--data-parallel-size": "--replicas",
    "--gpu-memory-utilization": "--gpu-fraction",
    "--max-num-seqs": "--max-running",
    "--allowed-local-media-path": "--media-dir",
    "--ssl-certfile": "--tls-cert",
    "--ssl-keyfile": "--tls-key",
}
