"""The commands that run a server or a part of a cluster, in the foreground."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlplat.cli import flags
from vlplat.cli.vllm.command import as_typed
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

if TYPE_CHECKING:
    from vlplat.node import HttpOptions

Host = Annotated[str, typer.Option(help="Any but a loopback address needs an API key.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: VLPLAT_ENDPOINT's, or 9997.")]
PrivateUrls = Annotated[
    bool, typer.Option("--allow-private-urls", help="Let image URLs reach private addresses.")
]
MediaDirs = Annotated[
    list[Path] | None,
    typer.Option(metavar="FOLDER", help="Let requests name the files under it; repeatable."),
]
Origins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ORIGIN", help="Let this site's pages call it, like http://localhost:5173; repeatable."
    ),
]
TlsCert = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="VLPLAT_TLS_CERT",
        readable=False,
        help="Serve HTTPS with this certificate or chain, in PEM.",
    ),
]
TlsKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="VLPLAT_TLS_KEY", readable=False, help="Its private key, in PEM."),
]
RemoteCode = Annotated[
    bool, typer.Option("--allow-remote-code", help="Let a launch run a checkpoint's own Python.")
]
Join = Annotated[str, typer.Option(metavar="URL", help="The supervisor's, like http://10.0.0.1:9997.")]
Token = Annotated[str, typer.Option(envvar="VLPLAT_TOKEN", help="What `vlplat token` prints there.")]
Advertise = Annotated[
    str | None, typer.Option(metavar="HOST", help="Where others reach it, if not at --host.")
]


@flags.with_flags(flags.LAUNCH)
def serve(
    ctx: typer.Context,
    ref: flags.Ref = None,
    model: flags.RefFlag = None,
    host: Host = settings.DEFAULT_HOST,
    port: Port = None,
    allow_private_urls: PrivateUrls = False,
    media_dir: MediaDirs = None,
    allow_origin: Origins = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_remote_code: RemoteCode = False,
    api_key: Annotated[list[str] | None, typer.Option(hidden=True)] = None,  # vLLM's
    **options: Any,
) -> None:
    """Run a server in the foreground. With a model, it serves that one, and stores nothing."""
    from vlplat import node

    http, given = (
        _http(host, port, allow_private_urls, media_dir, allow_origin, tls_cert, tls_key),
        flags.given(options, flags.LAUNCH),
    )
    if ref is not None or model is not None or given:
        from vlplat.cli.foreground import serve_model

        ref = flags.one_model("serve", ref, model)
        serve_model(ref, given, http, api_key or [], allow_remote_code, partial(as_typed, meta=ctx.meta))
    elif api_key:
        raise VlplatError(
            "--api-key is for `vlplat serve REF`. Name a model, or set VLPLAT_API_KEY in its place."
        )
    else:
        node.serve(http, allow_remote_code)


def supervisor(
    host: Host = settings.DEFAULT_HOST,
    port: Port = None,
    advertise: Advertise = None,
    actor_port: Annotated[
        int, typer.Option(min=0, max=65535, help="For workers and gateways; 0 takes any.")
    ] = 0,
    allow_private_urls: PrivateUrls = False,
    media_dir: MediaDirs = None,
    allow_origin: Origins = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run a cluster's supervisor, with a gateway."""
    from vlplat import node

    node.supervisor(
        _http(host, port, allow_private_urls, media_dir, allow_origin, tls_cert, tls_key),
        advertise,
        actor_port,
    )


def worker(
    join: Join,
    token: Token,
    host: Annotated[
        str | None, typer.Option(help="Default: the address that leads to the supervisor.")
    ] = None,
    advertise: Advertise = None,
    ports: Annotated[
        str | None,
        typer.Option(
            metavar="FIRST-LAST",
            envvar="VLPLAT_WORKER_PORTS",
            help="The ports to listen on: one for it, and one for each replica. Default: any.",
        ),
    ] = None,
    allow_remote_code: RemoteCode = False,
    ca_cert: flags.CaCert = None,
) -> None:
    """Run models on this machine for a cluster."""
    from vlplat import node
    from vlplat.cluster.rpc.ports import PortRange

    allowed = None if ports is None else PortRange.parse(ports)
    node.worker(join, _checked(token), host, advertise, allowed, allow_remote_code)


def gateway(
    join: Join,
    token: Token,
    host: Host = settings.DEFAULT_HOST,
    port: Port = None,
    allow_private_urls: PrivateUrls = False,
    media_dir: MediaDirs = None,
    allow_origin: Origins = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    ca_cert: flags.CaCert = None,
) -> None:
    """Run another gateway for a cluster."""
    from vlplat import node

    node.gateway(
        _http(host, port, allow_private_urls, media_dir, allow_origin, tls_cert, tls_key),
        join,
        _checked(token),
    )


def token() -> None:
    """Print the token that workers and gateways join this machine's supervisor with."""
    from vlplat.cluster.rpc.identity import cluster_token

    print(cluster_token())


def _http(
    host: str,
    port: int | None,
    allow_private_urls: bool,
    media_folders: list[Path] | None,
    origins: list[str] | None,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> "HttpOptions":
    from vlplat.gateway.cors import parse_origin
    from vlplat.gateway.https.certificate import ServerCertificate
    from vlplat.node import HttpOptions

    if tls_key and not tls_cert:
        raise VlplatError("--tls-key needs its certificate. Give --tls-cert too.")
    certificate = ServerCertificate(tls_cert, tls_key) if tls_cert else None
    allowed = list(map(parse_origin, origins or ()))
    usual = settings.parse_endpoint(settings.endpoint()).port or settings.DEFAULT_PORT
    return HttpOptions(host, port or usual, allow_private_urls, media_folders or [], allowed, certificate)


def _checked(token: str) -> str:
    if not token.strip():
        raise VlplatError(
            "--token is empty. Give the one that `vlplat token` prints on the supervisor's machine."
        )
    return token.strip()
